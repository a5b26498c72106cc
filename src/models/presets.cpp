#include "models/presets.h"

#include <algorithm>
#include <cctype>

#include "models/family.h"

namespace reloom {

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    for (const Preset& preset : family.presets) names.emplace_back(preset.name);
  }
  std::ranges::sort(names);
  return names;
}

std::optional<Json> find_preset(std::string_view name) {
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  for (const Family& family : families()) {
    for (const Preset& preset : family.presets) {
      if (!std::ranges::equal(name, preset.name, {}, lower)) continue;
      Json config = parse_json(preset.base);
      config.update(parse_json(preset.changes), true);
      config["model_type"] = family.model_type;
      return config;
    }
  }
  return std::nullopt;
}

}  // namespace reloom
