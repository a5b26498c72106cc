#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace reloom {

// A test that would backtrack for too long throws Error. Any thread may use one.
using NameTest = std::function<bool(const std::string& name)>;

// What of a name an expression must match.
enum class Matched : std::uint8_t {
  kWhole,
  kStart,
  kLastParts,  // From the start or from a dot, to the end.
};

// A regular expression, read as Python reads it or refused.
NameTest python_expression(const std::string& pattern, Matched matched);

}  // namespace reloom
