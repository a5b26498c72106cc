#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace reloom {

// The value that `text` names. Anything else is an error that lists the choices.
template <typename T>
T choose(std::string_view what, std::string_view text,
         std::initializer_list<std::pair<std::string_view, T>> choices) {
  std::vector<std::string> names;
  for (const auto& [name, value] : choices) {
    if (name == text) return value;
    if (!name.empty()) names.emplace_back(name);
  }
  fail("'{}' is not a supported {}; the choices are {}", text, what, join(names, ", "));
}

}  // namespace reloom
