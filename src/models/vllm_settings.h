#pragma once

#include <vector>

#include "models/comparing.h"

namespace reloom {

// The settings in which a model, the first side, departs from what vLLM's model of its family has
// built in. vLLM reads no key for those, and drops a bias that it does not expect.
std::vector<SettingDifference> ignored_by_vllm(const Settings& settings);

// Whether vLLM's layerwise reload loses a tensor of this model, or stops at one.
bool breaks_vllm_reload(const Settings& settings);

}  // namespace reloom
