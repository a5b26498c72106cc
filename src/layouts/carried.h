#pragma once

#include <string>

#include "layouts/layout.h"

namespace reloom {

// One parameter of a carried model, whole, as a tensor of that name.
StoredTensor carried_tensor(const Model& model, size_t parameter, std::string name);

// Each parameter under its own name.
Layout carried_layout(const Model& model);

}  // namespace reloom
