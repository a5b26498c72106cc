#pragma once

#include <string>
#include <vector>

#include "models/module.h"

namespace reloom {

// The rows of modules_to_compare that have a setting, one for each, with `when` filled in.
std::vector<SettingRow> setting_rows(const Family* family);

// The settings that bear on the logits, and the kept ones, each as it is compared.
Settings settings_in_effect(const Settings& settings);

struct SettingDifference {
  std::string setting;  // As config.json names it, such as "rope_theta" or "rope_scaling.factor".
  std::string first;
  std::string second;
};

// Only differences that change the parameters or the logits, in the order of their names.
std::vector<SettingDifference> compare_settings(const Settings& first, const Settings& second);

}  // namespace reloom
