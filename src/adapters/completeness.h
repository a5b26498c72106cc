#pragma once

#include <span>

#include "adapters/changes.h"

namespace reloom {

// Throws unless `changes` has something for all that the config targets or saves. PEFT would load
// such an adapter with a warning, and leave the rest untrained. `tensors` are the model's, under
// the names that any version of transformers gives them.
void require_complete(const Targets& targets, const Model& model,
                      std::span<const StoredTensor* const> tensors, const Changes& changes);

}  // namespace reloom
