#include "open/shards.h"

#include <set>

#include "base/json.h"
#include "checkpoint/companions.h"
#include "layouts/megatron/shard.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "models/carried.h"
#include "models/config.h"
#include "models/modules/decoder.h"
#include "models/modules/mtp.h"
#include "open/opening.h"

namespace reloom {
namespace {

void borrow_experts(const Model& model, const Source& lender, Layout& layout,
                    Container& container) {
  lender.require_flawless();
  std::vector<bool> held(model.parameters().size());
  for (const StoredTensor& tensor : layout) {
    for (const Piece& piece : tensor.pieces) held[piece.parameter] = true;
  }
  for (const StoredTensor& tensor : lender.layout()) {
    StoredTensor borrowed = tensor;
    borrowed.pieces.clear();
    for (Piece piece : tensor.pieces) {
      if (piece.parameter == Piece::kPadding) continue;
      const Parameter& theirs = lender.model()[piece.parameter];
      const std::optional<size_t> ours = model.find(theirs.name);
      if (!theirs.is_expert_matrix() || !ours || held[*ours]) continue;
      if (model[*ours].size != theirs.size) {
        fail("{} has another size in the checkpoint than in the config", theirs.name);
      }
      piece.parameter = *ours;
      borrowed.pieces.push_back(piece);
    }
    if (borrowed.pieces.empty()) continue;
    for (const std::string& key : tensor.keys()) container.insert(*lender.container().find(key));
    layout.push_back(std::move(borrowed));
  }
}

void check_added_token(const Embedding& embedding, int64_t vocab, int64_t token) {
  if (token < vocab || token >= embedding.rows) return;
  fail(
      "the tokenizer has token {}, but vocab_size is {}, so that token's row would be dropped as "
      "padding. Give a config with the vocab_size that was trained, at most {}",
      token, vocab, embedding.rows);
}

}  // namespace

void ModelDescription::set_companions(Companions companions) {
  checkpoint.companions = std::move(companions);
  known_highest_token.reset();
}

int64_t ModelDescription::highest_token() const {
  if (!known_highest_token) known_highest_token = highest_added_token(checkpoint.companions);
  return *known_highest_token;
}

ModelDescription describe_model(const Json& config, bool carry) {
  ModelDescription description;
  if (carry || !has_family(config)) {
    description.model =
        std::make_shared<const Model>(required_value<std::string>(config, "model_type"),
                                      carried_settings(config), std::vector<Parameter>());
    description.checkpoint.config = std::make_shared<Json>(config);
    return description;
  }
  description.model = std::make_shared<const Model>(read_config(config));
  description.checkpoint.config =
      std::make_shared<Json>(write_config(description.model->settings(), config));
  return description;
}

ModelDescription describe_model(Checkpoint checkpoint) {
  std::shared_ptr<const Model> model = checkpoint.source->shared_model();
  checkpoint.source = checkpoint.unmerged = nullptr;
  return {std::move(model), std::move(checkpoint)};
}

Checkpoint open_for(const ModelDescription& description, const fs::path& path,
                    OpenOptions options) {
  options.carry = description.model->is_carried();
  return open_checkpoint(path, options,
                         StatedSettings{"the live model's config", *description.checkpoint.config});
}

ModelDescription describe_model(const OpenOptions& options) {
  const Supplied supplied = read_supplied(options);
  if (!supplied.config) fail("the model's Hugging Face config is needed");
  ModelDescription description = in_context(supplied.config->origin, [&] {
    return describe_model(supplied.config->values, options.carry);
  });
  add_companions({&supplied.folder, 1}, description.checkpoint);
  description.checkpoint.inputs.push_back(fs::absolute(supplied.config->origin));
  return description;
}

ModelDescription with_held_mtp(ModelDescription description, std::span<const std::string> names) {
  const Settings& stated = description.model->settings();
  if (!can_have_mtp(stated) && !is_multimodal(stated)) return description;
  std::set<std::string, std::less<>> held;
  for (const std::string& name : names) held.insert(unwrapped_name(name));
  const auto has = [&](std::string_view name) { return held.contains(name); };
  Settings settings = with_megatron_mtp(with_held_towers(stated, has), has);
  if (settings[kMtpLayers] == 0) settings = with_stored_mtp(std::move(settings), has);
  description.model = std::make_shared<const Model>(settings);
  return description;
}

void check_embedding(const Embedding& embedding, int64_t vocab,
                     std::span<const StatedSettings> trainer, const Checkpoint& checkpoint) {
  if (embedding.rows <= vocab) return;
  check_added_token(embedding, vocab, highest_added_token(checkpoint.companions));
  check_padding(embedding, vocab, trainer, *checkpoint.config);
}

Shard checked_megatron_shard(const ModelDescription& description, const MegatronPlace& place,
                             const TensorHeaders& tensors,
                             std::span<const StatedSettings> trainer) {
  Shard shard = megatron_shard(*description.model, place, tensors);
  require_known_maths(description.model->settings(), "Megatron");
  const Embedding embedding{embedding_rows(place, tensors), place.tensor.count};
  if (const int64_t vocab = description.model->settings()[kVocab]; embedding.rows > vocab) {
    check_added_token(embedding, vocab, description.highest_token());
    check_padding(embedding, vocab, trainer, *description.checkpoint.config);
  }
  return shard;
}

Checkpoint join_shards(const ModelDescription& description, std::span<const LabelledShard> shards,
                       const std::function<Chunk(size_t, size_t)>& chunk_of,
                       const Checkpoint* experts) {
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
  if (experts != nullptr && experts->unmerged) {
    // So that saving treats experts with an adapter in them as any merge.
    Layout base_layout = layout;
    Container base_container = container;
    borrow_experts(*description.model, *experts->unmerged, base_layout, base_container);
    checkpoint.unmerged = std::make_shared<Source>(description.model, std::move(base_layout),
                                                   std::move(base_container));
  }
  if (experts != nullptr) {
    borrow_experts(*description.model, *experts->source, layout, container);
    checkpoint.inputs.insert(checkpoint.inputs.end(), experts->inputs.begin(),
                             experts->inputs.end());
  }
  checkpoint.source =
      std::make_shared<Source>(description.model, std::move(layout), std::move(container));
  return checkpoint;
}

}  // namespace reloom
