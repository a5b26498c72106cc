#pragma once

#include <functional>
#include <span>

#include "checkpoint/checkpoint.h"
#include "layouts/shard.h"

namespace reloom {

// A model with its config and tokenizer, and no weights yet.
struct ModelDescription {
  std::shared_ptr<const Model> model;
  Checkpoint checkpoint;  // With no source.
};

// From `options.config`: a Hugging Face folder, hub id or JSON file.
ModelDescription describe_model(const OpenOptions& options);
ModelDescription describe_model(const Json& config);

struct LabelledShard {
  std::string label;  // For messages, such as "rank 3".
  std::shared_ptr<const Shard> shard;
};

// Joins shards into one checkpoint. What several hold is a replica. `chunk_of(shard, tensor)` says
// where a tensor's bytes are; its box is set here. Expert matrices that no shard holds are
// taken from `experts`, whose model may have more layers.
Checkpoint join_shards(const ModelDescription& description, std::span<const LabelledShard> shards,
                       const std::function<Chunk(size_t, size_t)>& chunk_of,
                       const Checkpoint* experts = nullptr);

}  // namespace reloom
