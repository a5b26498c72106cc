#pragma once

#include <string_view>

#include "base/json.h"

namespace reloom {

// NaN, Infinity and integers of over 64 bits are held as their text, in nlohmann's binary type. So
// they are written as they were read, equal themselves, and never pass for an ordinary number.
inline Json verbatim_number(std::string_view text) {
  return Json::binary({text.begin(), text.end()});
}

inline std::string_view verbatim_text(const Json& number) {
  const Json::binary_t& bytes = number.get_binary();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace reloom
