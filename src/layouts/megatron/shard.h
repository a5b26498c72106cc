#pragma once

#include "layouts/megatron/parallel.h"
#include "layouts/shard.h"

namespace reloom {

// What a Megatron model's state dict holds on one rank.

// The names tell Transformer Engine's modules from the local ones, and the embedding's shape the
// padded vocabulary. The tensors must be exactly the place's, apart from extra state.
Shard megatron_shard(const Model& model, const MegatronPlace& place, const TensorHeaders& tensors);

// Of the whole embedding or head, padding included. 0 if the place has neither.
int64_t embedding_rows(const MegatronPlace& place, const TensorHeaders& tensors);

// The tensors that the place has under Transformer Engine, with no padding.
Layout default_megatron_shard_layout(const Model& model, const MegatronPlace& place);

}  // namespace reloom
