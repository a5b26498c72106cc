#pragma once

#include <optional>

#include "layouts/layout.h"
#include "models/modules/attention.h"

// Some stacks keep room for weights that a model never uses, such as the keys and values of a layer
// that takes another's. They are no parameters: a layout has padding in their place.
namespace reloom {

constexpr std::string_view kIdleRule = "unused keys and values";

// The model with those that `holder` has as parameters too. Empty if there are none.
std::optional<Model> with_idle_weights(const Model& model, IdleWeights holder);

// A layout of `padded`, which that gave, as one of `model`. In one that is only `written`, values
// that are the keys repeat them, as Megatron-Bridge's import has it. Training moves the two apart.
Layout idle_as_padding(Layout layout, const Model& padded, const Model& model,
                       bool written = false);

}  // namespace reloom
