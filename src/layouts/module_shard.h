#pragma once

#include "layouts/shard.h"

namespace reloom {

// The tensors of a torch module that has Hugging Face's names.

// A rank's part of a tensor.
struct HeldTensor {
  DType dtype = DType::kBF16;
  Dims shape;                            // Of the whole.
  std::vector<std::vector<Range>> runs;  // For each axis, the positions held, in their order.
};
using HeldTensors = std::map<std::string, HeldTensor, std::less<>>;

// Names may be wrapped, and NeMo Automodel's. Empty parts are left out. A `partial` module may lack
// tensors, which joining the shards will ask for.
Shard module_shard(const Model& model, const HeldTensors& held, bool partial);

}  // namespace reloom
