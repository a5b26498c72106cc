#pragma once

#include <functional>
#include <optional>
#include <span>

#include "checkpoint/checkpoint.h"
#include "layouts/megatron/padding.h"
#include "layouts/megatron/parallel.h"
#include "layouts/shard.h"

namespace reloom {

// A model with its config and tokenizer, and no weights yet.
struct ModelDescription {
  std::shared_ptr<const Model> model;
  Checkpoint checkpoint;  // With no source.

  void set_companions(Companions companions);
  // The tokenizer is parsed once, at the first call.
  [[nodiscard]] int64_t highest_token() const;

  mutable std::optional<int64_t> known_highest_token{};
};

// From `options.config`: a Hugging Face folder, hub id or JSON file.
ModelDescription describe_model(const OpenOptions& options);
// A carried model has no parameters yet.
ModelDescription describe_model(const Json& config, bool carry = false);
ModelDescription describe_model(Checkpoint checkpoint);

// Opens a checkpoint with the model's config as the supplied one, and carried if the model is.
Checkpoint open_for(const ModelDescription& description, const fs::path& path, OpenOptions options);

// With the multi-token prediction layers and the towers that a live model has. `names` are those of
// every rank's tensors; they may be Megatron's or Hugging Face's.
ModelDescription with_held_mtp(ModelDescription description, std::span<const std::string> names);

// What a Megatron rank holds. Throws if rows past the vocabulary may be tokens; `trainer` has the
// settings that may account for them.
Shard checked_megatron_shard(const ModelDescription& description, const MegatronPlace& place,
                             const TensorHeaders& tensors,
                             std::span<const StatedSettings> trainer = {});

// Throws unless those rows are padding, by check_padding and by the checkpoint's tokenizer.
void check_embedding(const Embedding& embedding, int64_t vocab,
                     std::span<const StatedSettings> trainer, const Checkpoint& checkpoint);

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
