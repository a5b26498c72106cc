#include "base/json.h"

#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/json_verbatim.h"

namespace reloom {
namespace {

[[noreturn]] void fail_type(const Json& value, std::string_view what, std::string_view expected) {
  fail("'{}' should be {}, but is {}", what, expected, json_brief(value));
}

}  // namespace

const Json* find_value(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

void fail_missing_key(std::string_view key) { fail("'{}' is missing", key); }

template <>
int64_t json_as(const Json& value, std::string_view what) {
  if (value.is_number_unsigned()) {
    if (value.get<uint64_t>() <= INT64_MAX) return value.get<int64_t>();
  } else if (value.is_number_integer()) {
    return value.get<int64_t>();
  } else if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (std::abs(number) <= 0x1p53 && number == std::floor(number)) return std::llround(number);
  }
  fail_type(value, what, "a whole number");
}

template <>
double json_as(const Json& value, std::string_view what) {
  if (value.is_number()) return value.get<double>();
  if (!value.is_binary()) fail_type(value, what, "a number");
  const std::string_view text = verbatim_text(value);
  double number = NAN;
  std::from_chars(text.data(), text.data() + text.size(), number);
  if (!std::isfinite(number)) fail_type(value, what, "a finite number");
  return number;
}

template <>
bool json_as(const Json& value, std::string_view what) {
  if (!value.is_boolean()) fail_type(value, what, "true or false");
  return value.get<bool>();
}

template <>
std::string json_as(const Json& value, std::string_view what) {
  if (!value.is_string()) fail_type(value, what, "a string");
  return value.get<std::string>();
}

}  // namespace reloom
