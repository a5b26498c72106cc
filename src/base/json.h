#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace reloom {

// Accepts a byte order mark and UTF-16. Refuses deep nesting, and a key with two different values.
Json parse_json(std::string_view text);

// The file must hold an object. Errors name the file.
Json read_json_object(const std::filesystem::path& path);

// Indented and ASCII only, with a final newline.
std::string json_text(const Json& value);

// One short line, for messages.
std::string json_brief(const Json& value);

// Null if `object` is no object, lacks `key`, or holds null there.
const Json* find_value(const Json& object, std::string_view key);

// T is int64_t (1e6 counts), double, bool or std::string. A value of another type is an error
// that names `what`.
template <typename T>
T json_as(const Json& value, std::string_view what);

// Empty where find_value finds nothing.
template <typename T>
std::optional<T> optional_value(const Json& object, std::string_view key) {
  const Json* value = find_value(object, key);
  return value == nullptr ? std::nullopt : std::optional<T>(json_as<T>(*value, key));
}

[[noreturn]] void fail_missing_key(std::string_view key);

template <typename T>
T required_value(const Json& object, std::string_view key) {
  const Json* value = find_value(object, key);
  if (value == nullptr) fail_missing_key(key);
  return json_as<T>(*value, key);
}

}  // namespace reloom
