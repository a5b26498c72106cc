#pragma once

#include "checkpoint/checkpoint.h"

// For completing a trainer's save from the model that it started from.
namespace reloom {

// The source's layout, for a model that has its parameters at other indices.
Layout relabelled(const Source& source, const Model& model);

// Adds a tensor of `base`, whose pieces already name the borrower's parameters.
void borrow_tensor(StoredTensor tensor, const Checkpoint& base, bool decode, Layout& layout,
                   Container& container);
// The tensors must say so too: a trainer's save is plain, though its config may be the base's.
bool is_quantized_like(const Checkpoint& checkpoint, const Checkpoint& base);

}  // namespace reloom
