#include "checkpoint/shards.h"

#include "checkpoint/companions.h"
#include "checkpoint/opening.h"
#include "models/config.h"

namespace reloom {

ModelDescription describe_model(const Json& config) {
  ModelDescription description{std::make_shared<const Model>(read_architecture(config)), {}};
  description.checkpoint.config =
      std::make_shared<Json>(write_config(description.model->architecture(), config));
  return description;
}

ModelDescription describe_model(const OpenOptions& options) {
  const Supplied supplied = read_supplied(options);
  if (!supplied.config) fail("the model's Hugging Face config is needed");
  ModelDescription description =
      in_context(supplied.config->origin, [&] { return describe_model(supplied.config->values); });
  add_companions({&supplied.folder, 1}, description.checkpoint);
  description.checkpoint.inputs.push_back(fs::absolute(supplied.config->origin));
  return description;
}

Checkpoint join_shards(const ModelDescription& description, std::span<const LabelledShard> shards,
                       const std::function<Chunk(size_t, size_t)>& chunk_of) {
  Layout layout;
  Container container;
  for (size_t index = 0; index < shards.size(); ++index) {
    const Shard& shard = *shards[index].shard;
    for (size_t tensor = 0; tensor < shard.layout.size(); ++tensor) {
      StoredTensor& stored = layout.emplace_back(shard.layout[tensor]);
      stored.name = fmt::format("{} ({})", stored.name, shards[index].label);
      Chunk chunk = chunk_of(index, tensor);
      chunk.box = Box::whole(stored.shape);
      container[stored.name] = {shard.dtypes[tensor], stored.shape, {std::move(chunk)}};
    }
  }
  Checkpoint checkpoint = description.checkpoint;
  checkpoint.layout = "megatron";
  checkpoint.source = std::make_shared<Source>(description.model, layout, std::move(container));
  return checkpoint;
}

}  // namespace reloom
