#pragma once

#include <functional>
#include <string_view>

#include "containers/container.h"
#include "layouts/layout.h"
#include "models/family.h"

// Qwen3-VL-MoE's releases hold each expert's matrices as [in, out]. transformers 5 holds and saves
// them as [out, in] under the same names, and turns a stored one only if its shape is not its own.
namespace reloom {

// Null for a name that a checkpoint or a rank lacks.
using ShapeOf = std::function<const Dims*(std::string_view name)>;
ShapeOf shapes_in(const Container& container);

// In such a family, gives each layer of a stored layout the orientation that its two tensors have.
// Nothing is guessed: gate and up together are square only where down is not, so just one fits.
void orient_stored_experts(const Model& model, const ShapeOf& shape_of, Layout& layout);

// The released form, unless transformers would leave a square tensor of it unturned. Then its own,
// which any other reader refuses by the shape of the other tensor.
ExpertForm form_for_transformers(const Model& model);

}  // namespace reloom
