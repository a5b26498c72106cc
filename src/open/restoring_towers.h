#pragma once

#include "open/opening.h"

namespace reloom {

// If the supplied config is multimodal and the checkpoint is its language model alone, adds the
// towers of the supplied base model. Without that model's weights, the result cannot be saved.
// To a tower that Megatron trained, it adds the base's part that no rank held, if there is one.
void restore_towers(Checkpoint& checkpoint, const Supplied& supplied);

}  // namespace reloom
