#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "layouts/layout.h"
#include "tensor/dtype.h"

namespace reloom {

struct TensorHeader {
  DType dtype = DType::kBF16;
  Dims shape;
};
using TensorHeaders = std::map<std::string, TensorHeader, std::less<>>;

// The part of a model that one state dict of one rank holds.
struct Shard {
  // Under the state dict's own names. A tensor may have another shape than it declares, with the
  // same row-major bytes.
  Layout layout;
  std::vector<DType> dtypes;  // One for each tensor.
  // If a load fills some of their padding, each tensor's pieces with that.
  Layout filled{};
};

// Without the parts that wrappers add, such as DDP's and activation checkpointing's.
std::string unwrapped_name(std::string_view name);

}  // namespace reloom
