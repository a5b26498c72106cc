#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "layouts/layout.h"

namespace reloom {

// The tensors that vLLM and SGLang join into one matrix as they load, such as q, k and v. The
// engines know them by their names, whatever the model, and keep one scale for the whole. Each
// group is the indices of two or more.
std::vector<std::vector<size_t>> fused_names(std::span<const std::string_view> tensors);

// The same for quantized tensors, less any that lacks its group's codec or number of matrices.
std::vector<std::vector<size_t>> fused_groups(std::span<const StoredTensor* const> tensors);

}  // namespace reloom
