#pragma once

#include "layouts/shard.h"

namespace reloom {

// The tensors of a torch module that has Hugging Face's names.

// A rank's part of a tensor.
struct HeldTensor {
  DType dtype = DType::kBF16;
  Dims shape;  // Of the whole.
  Box box;
};
using HeldTensors = std::map<std::string, HeldTensor, std::less<>>;

// Names may be wrapped. Empty parts are left out. With `experts_elsewhere`, the experts' matrices
// may be absent.
Shard module_shard(const Model& model, const HeldTensors& held, bool experts_elsewhere = false);

}  // namespace reloom
