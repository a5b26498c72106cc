#pragma once

#include <functional>
#include <memory>

#include "checkpoint/checkpoint.h"

// For completing a trainer's save from the model that it started from.
namespace reloom {

// The source's layout, for a model that has its parameters at other indices.
Layout relabelled(const Source& source, const Model& model);

// The tensors of the base that start with a `wanted` parameter, with pieces that name those of
// `model`. The two may have different numbers of layers before their multi-token prediction.
Layout lent_by(const Checkpoint& base, const Model& model,
               const std::function<bool(const Parameter&)>& wanted);

// Makes the checkpoint one of `model`, by adding the tensors that `base` has `lent`.
void complete_from(const Checkpoint& base, Layout lent, std::shared_ptr<const Model> model,
                   Checkpoint& checkpoint);

// Whether complete_from() added it.
bool is_borrowed(const StoredTensor& tensor);

}  // namespace reloom
