#include "models/modules/tower_keys.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "models/config.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

bool is_tower_key(const SettingRow& row) {
  return row.setting->name.find(' ') == std::string_view::npos;
}

// Null if it is absent.
const Json* value_at_path(const Json& config, std::string_view path) {
  const Json* value = &config;
  for (const std::string& step : name_parts(path)) {
    const auto index = parse_count(step);
    if (index ? !value->is_array() || *index >= std::ssize(*value) : !value->is_object()) {
      fail("'{}' cannot be read from {}", path, json_brief(*value));
    }
    value = index ? &(*value)[static_cast<size_t>(*index)] : find_value(*value, step);
    if (value == nullptr) break;
  }
  return value;
}

SettingValue tower_value(const Json& config, const AnySetting& setting) {
  const Json* value = value_at_path(config, setting.name);
  if (value == nullptr) return setting.off_value();
  if (setting.type != AnySetting::Type::kSize) return setting.parse(*value, setting.name);
  return read_size({{setting.name, *value}}, setting.name);
}

}  // namespace

void read_keys_by_path(const Json& config, const Module& tower, Settings& settings) {
  for (const SettingRow& row : tower.settings) {
    if (is_tower_key(row)) settings.set_value(*row.setting, tower_value(config, *row.setting));
  }
}

void write_keys_by_path(const Settings& settings, const Module& tower, Json& config) {
  for (const SettingRow& row : tower.settings) {
    if (!is_tower_key(row)) continue;
    const SettingValue value = settings.value(*row.setting);
    // A list is written whole.
    const bool listed = parse_count(name_parts(row.setting->name).back()).has_value();
    std::string pointer = fmt::format("/{}", row.setting->name);
    std::ranges::replace(pointer, '.', '/');
    if (listed || value != tower_value(config, *row.setting)) {
      config[Json::json_pointer(pointer)] = as_json(value);
    }
  }
}

void read_tower_rope_type(const Json& config, Settings& settings) {
  const Json* vision = find_value(config, "vision_config");
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    const Json* rope = vision == nullptr ? nullptr : find_value(*vision, name);
    if (rope == nullptr || rope->empty()) continue;
    const Json* type = find_value(*rope, "rope_type");
    if (type == nullptr) type = find_value(*rope, "type");
    if (type != nullptr && *type != "axial" && *type != "default") {
      settings.foreign[std::string(kTowerRope)] = foreign_text(*type);
    }
    return;
  }
}

Json part_for_bridge(const Settings& settings, std::string_view part, std::string_view type) {
  Json config = write_config(settings, Json::object()).at(part);
  config.erase("model_type");
  config["_target_"] = fmt::format("transformers.models.{}", type);
  return config;
}

}  // namespace reloom
