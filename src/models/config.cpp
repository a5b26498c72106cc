#include "models/config.h"

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "models/family.h"
#include "models/modules/score_head.h"

namespace reloom {
namespace {

std::int64_t read_from(std::int64_t least, const Json& config, std::string_view key) {
  constexpr std::int64_t kLargest = 1 << 24;
  const auto size = required_value<std::int64_t>(config, key);
  if (size < least || size > kLargest) {
    fail("'{}' is {}, outside {} to {}", key, size, least, kLargest);
  }
  return size;
}

const Json& keys_of(const Json& config, const Family& family) {
  if (family.config_root.empty()) return config;
  const Json* keys = find_value(config, family.config_root);
  if (keys == nullptr) fail_missing_key(family.config_root);
  if (!keys->is_object()) {
    fail("'{}' should be an object, not {}", family.config_root, json_brief(*keys));
  }
  return *keys;
}

}  // namespace

Settings read_config(const Json& config) {
  const auto model_type = required_value<std::string>(config, "model_type");
  if (const Family* family = find_family(model_type)) return read_config(config, *family);
  std::vector<std::string> names;
  for (const Family& family : families()) names.emplace_back(family.model_type);
  fail(
      "this needs a family that Reloom knows, and the model_type '{}' has none. The families are "
      "{}",
      model_type, join(names, ", "));
}

Settings read_config(const Json& config, const Family& family) {
  Json keys = parse_json(family.defaults);
  keys.update(keys_of(config, family));
  Settings settings;
  settings.family = &family;
  // Under it, transformers lets any family's tokens see those after them.
  if (optional_value<bool>(keys, "is_causal") == false) settings.foreign["is_causal"] = "false";
  for (const ConfigRow& row : family.config) {
    if (row.read) row.read(keys, settings);
  }
  for (const ConfigRow& row : family.outer_config) {
    if (row.read) row.read(config, settings);
  }
  read_score_keys(config, settings);
  for (const Module* module : family.modules) {
    if (module->check != nullptr) module->check(settings);
  }
  return settings;
}

Json write_config(const Settings& settings, const Json& base) {
  const Family& family = *settings.family;
  Json config = base.is_object() ? base : Json::object();
  config["model_type"] = family.model_type;
  state_head(score_head(settings), family, config);
  Json& keys = family.config_root.empty() ? config : config[family.config_root];
  if (!keys.is_object()) keys = Json::object();
  for (const ConfigRow& row : family.config) {
    if (row.write) row.write(settings, keys);
  }
  for (const ConfigRow& row : family.outer_config) {
    if (row.write) row.write(settings, config);
  }
  return config;
}

void require_known_maths(const Settings& settings, std::string_view who) {
  if (settings.foreign.empty()) return;
  std::vector<std::string> described;
  for (const auto& [key, value] : settings.foreign) {
    described.push_back(fmt::format("'{}' is {}", key, json_brief(parse_json(value))));
  }
  fail("{}, which is not supported by {}; the hf layout and the engines' keep it as it is",
       join(described, " and "), who);
}

std::int64_t read_size(const Json& config, std::string_view key) {
  return read_from(1, config, key);
}

std::int64_t read_count(const Json& config, std::string_view key) {
  return read_from(0, config, key);
}

double read_positive(const Json& config, std::string_view key) {
  const auto value = required_value<double>(config, key);
  if (!(value > 0)) fail("'{}' is {}, not above 0", key, value);
  return value;
}

}  // namespace reloom
