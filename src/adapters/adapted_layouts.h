#pragma once

#include <vector>

#include "adapters/adapter_tensors.h"
#include "layouts/layout.h"

namespace reloom {

// The tensors that an adapter may name. The first layout has transformers' names in memory, and the
// second the saved ones. Only routers and experts are in both.
std::vector<Layout> adapted_layouts(const Model& model, const AdapterTensors& tensors);

}  // namespace reloom
