#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "layouts/shard.h"

// A Megatron model's tensors under its modules' own names, each joined over all ranks. The formats
// fsdp_dtensor and torch_dcp have these, since they bypass the keys of torch_dist.
namespace reloom {

// The sizes of tensor parallelism that a trainer states.
struct TensorRanks {
  std::optional<std::int64_t> dense;
  std::optional<std::int64_t> experts;
};

// A tensor that was saved in sections, such as "weight_w" and "weight_v", counts as one, with their
// rows in order. `sectioned` says which were. Any other has one rank's share after another.
Layout megatron_modules_layout(const Model& model, const TensorHeaders& tensors,
                               const std::function<bool(std::string_view name)>& sectioned,
                               const TensorRanks& ranks);

}  // namespace reloom
