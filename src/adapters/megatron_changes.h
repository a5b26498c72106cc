#pragma once

#include "adapters/fitted_adapter.h"
#include "adapters/megatron_settings.h"

namespace reloom {

// For the tensors of a torch_dist checkpoint, whose chunks show how its ranks shared them. It fills
// in `base` and `changes`, which are what the model computed in training.
FittedAdapter fit_bridge_adapter(Checkpoint base, const BridgeSettings& settings,
                                 const Container& tensors);

}  // namespace reloom
