#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace reloom {

// Configs with the released models' dimensions, and tiny ones of each family.

std::vector<std::string> preset_names();

// Case does not matter.
std::optional<Json> find_preset(std::string_view name);

}  // namespace reloom
