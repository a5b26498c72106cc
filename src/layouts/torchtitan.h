#pragma once

#include <string_view>
#include <vector>

#include "layouts/resolver.h"

// The state dict of torchtitan's own models, in the names of any release from 0.0.2 to 0.4.0.
namespace reloom {

// Whether these are its names, whatever the model.
bool has_torchtitan_names(const HasTensor& has);

// Whether torchtitan has a model of this type whose names and order of rows are known.
bool is_torchtitan_type(std::string_view model_type);
std::vector<std::string_view> torchtitan_types();

// With the tower and the layers of multi-token prediction that the names show.
Settings with_torchtitan_parts(Settings settings, const HasTensor& has);

// The names decide which tensors are fused, and the family the order of q and k.
Layout torchtitan_layout(const Model& model, const HasTensor& has);

}  // namespace reloom
