#pragma once

#include "adapters/adapter_tensors.h"
#include "layouts/layout.h"

namespace reloom {

// The tensors that an adapter may name: under transformers' names in memory, then the saved ones,
// then those of other trainers. A parameter may be in several, and of two with one name the first
// counts.
Layout adapted_layout(const Model& model, const AdapterTensors& tensors);

}  // namespace reloom
