#pragma once

#include <vector>

#include "base/runner.h"
#include "checkpoint/checkpoint.h"
#include "reloom/reloom.h"

// Scales of activations and of the KV cache. Engines compute with them, and the forward pass here
// does not, so no logits can speak for them. Each finding is under a stored tensor's name.
namespace reloom {

// Those that no engine could divide by.
std::vector<Finding> check_calibration(const Checkpoint& checkpoint, Runner& runner);

// The same for each side. If both have one quantization_config, also those that differ or are lost.
std::vector<Finding> compare_calibration(const Checkpoint& first, const Checkpoint& second,
                                         Runner& runner);

}  // namespace reloom
