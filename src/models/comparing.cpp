#include "models/comparing.h"

#include <algorithm>

#include "models/family.h"
#include "models/modules/decoder.h"

namespace reloom {
namespace {

SettingValue effect_of(const SettingRow& row, const Settings& settings, std::int64_t layers) {
  SettingValue value = row.effect != nullptr ? row.effect(settings) : settings.value(*row.setting);
  if (auto* pattern = std::get_if<PerLayer>(&value)) pattern->resize(static_cast<size_t>(layers));
  return value;
}

void compare_rows(const Settings& first, const Settings& second,
                  std::vector<SettingDifference>& differences) {
  // Two model_types can name one class, as Kimi-K2's and DeepSeek-V3's do.
  if (first.family->class_name != second.family->class_name) {
    differences.push_back({"model_type", std::string(first.family->model_type),
                           std::string(second.family->model_type)});
  }
  const std::int64_t layers = std::min(first[kLayers], second[kLayers]);
  for (const SettingRow& row : setting_rows(first.family)) {
    // Whatever decides that a setting is unused is itself compared.
    if (!row.when(first) || !row.when(second)) continue;
    const SettingValue ours = effect_of(row, first, layers);
    const SettingValue theirs = effect_of(row, second, layers);
    if (same_value(ours, theirs)) continue;
    differences.push_back(
        {std::string(row.setting->name), row.setting->text(ours), row.setting->text(theirs)});
  }
}

}  // namespace

std::vector<SettingRow> setting_rows(const Family* family) {
  std::vector<SettingRow> rows;
  for (const Module* module : modules_to_compare(family)) {
    for (SettingRow row : module->settings) {
      const bool listed = std::ranges::find(rows, row.setting, &SettingRow::setting) != rows.end();
      if (row.setting == nullptr || listed) continue;
      if (row.when == nullptr) row.when = module->when;
      rows.push_back(row);
    }
  }
  return rows;
}

Settings settings_in_effect(const Settings& settings) {
  Settings effects;
  effects.family = settings.family;
  effects.foreign = settings.foreign;
  for (const SettingRow& row : setting_rows(settings.family)) {
    if (row.when(settings) || (row.is(SettingRow::kKept) && settings.has(*row.setting))) {
      effects.set_value(*row.setting, effect_of(row, settings, settings[kLayers]));
    }
  }
  return effects;
}

std::vector<SettingDifference> compare_settings(const Settings& first, const Settings& second) {
  std::vector<SettingDifference> differences;
  if (first.family != nullptr && second.family != nullptr) compare_rows(first, second, differences);
  for (const auto& [key, ours] : first.foreign) {
    const auto theirs = second.foreign.find(key);
    if (theirs != second.foreign.end() && theirs->second == ours) continue;
    differences.push_back({key, ours, theirs == second.foreign.end() ? "unset" : theirs->second});
  }
  for (const auto& [key, theirs] : second.foreign) {
    if (!first.foreign.contains(key)) differences.push_back({key, "unset", theirs});
  }
  std::ranges::stable_sort(differences, {}, &SettingDifference::setting);
  return differences;
}

}  // namespace reloom
