#include "layouts/megatron/yaml.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>

#include "base/error.h"
#include "base/json.h"

namespace reloom {
namespace {

// An alias may contain itself, or double the document at each level.
constexpr int kMaxDepth = 64;
constexpr std::int64_t kMaxExpandedBytes = 32'000'000;
constexpr std::int64_t kBytesPerNode = 64;

template <typename Number>
bool parse_whole(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

Json typed_scalar(const YAML::Node& node) {
  const std::string& text = node.Scalar();
  if (node.Tag() != "?") return text;  // Quoted, or tagged.
  if (bool flag = false; YAML::convert<bool>::decode(node, flag)) return flag;
  if (std::int64_t integer = 0; parse_whole(text, integer)) return integer;
  if (double real = 0; parse_whole(text, real) && std::isfinite(real)) return real;
  return text;
}

Json expand(const YAML::Node& node, int depth, std::int64_t& budget) {
  budget -= kBytesPerNode + std::ssize(node.Scalar());
  if (depth > kMaxDepth || budget < 0) fail("the YAML is too large or nested too deeply");
  if (node.IsScalar()) return typed_scalar(node);
  if (node.IsSequence()) {
    Json array = Json::array();
    for (const auto& item : node) array.push_back(expand(item, depth + 1, budget));
    return array;
  }
  if (!node.IsMap()) return nullptr;
  Json object = Json::object();
  for (const auto& entry : node) {
    const std::string& key = entry.first.Scalar();
    budget -= std::ssize(key);
    if (object.contains(key)) fail("the YAML has the key {} twice", key);
    object[key] = expand(entry.second, depth + 1, budget);
  }
  return object;
}

std::string float_text(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

void emit(YAML::Emitter& out, const Json& value) {
  if (value.is_object()) {
    out << YAML::BeginMap;
    for (const auto& [key, item] : value.items()) {
      out << YAML::Key << key << YAML::Value;
      emit(out, item);
    }
    out << YAML::EndMap;
  } else if (value.is_array()) {
    out << YAML::Flow << YAML::BeginSeq;
    for (const Json& item : value) emit(out, item);
    out << YAML::EndSeq;
  } else if (value.is_string()) {
    out << YAML::DoubleQuoted << value.get<std::string>();
  } else if (value.is_null()) {
    out << YAML::Null;
  } else {
    out << (value.is_number_float() ? float_text(value.get<double>()) : value.dump());
  }
}

}  // namespace

Json parse_yaml(std::string_view text) {
  // yaml-cpp takes a carriage return for a line's end only before a line feed.
  std::string lines(text);
  for (size_t at = lines.find('\r'); at != std::string::npos; at = lines.find('\r', at + 1)) {
    if (lines[at + 1] != '\n') lines[at] = '\n';
  }
  try {
    std::int64_t budget = kMaxExpandedBytes;
    return expand(YAML::Load(lines), 0, budget);
  } catch (const YAML::Exception& error) {
    fail("not valid YAML: {} (line {})", error.msg, error.mark.line + 1);
  }
}

std::string yaml_text(const Json& value) {
  YAML::Emitter out;
  emit(out, value);
  return std::string(out.c_str()) + "\n";
}

}  // namespace reloom
