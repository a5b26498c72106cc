#pragma once

#include <cstdint>
#include <optional>

#include "containers/torch_file.h"

// The tensors that the ranks of a distributed job pickle, each its own part.
namespace reloom {

struct TorchShard {
  ContainerTensor tensor;       // With the whole shape, and the chunks that this file holds.
  std::optional<int64_t> rank;  // That saved it, where that is recorded.
};

// A DTensor, or FSDP1's ShardedTensor.
bool is_distributed_tensor(const pickle::Value& value);

// Of one of those, or of a plain tensor, which is whole.
TorchShard torch_shard(const TorchFile& file, const pickle::Value& value);

}  // namespace reloom
