#include "adapters/carried_tying.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/adapter_tensors.h"
#include "adapters/carried_changes.h"
#include "adapters/live_names.h"
#include "adapters/plain_names.h"
#include "adapters/tying.h"
#include "base/json.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

// Their tie_word_embeddings also ties other tensors, which are saved once and would go missing.
constexpr auto kTypesWithMoreTies = std::to_array<std::string_view>({"zamba", "zamba2", "idefics"});

std::vector<size_t> matrices_named(const Model& model, bool (*is_named)(std::string_view)) {
  std::vector<size_t> found;
  for (size_t index = 0; const Parameter& parameter : model.parameters()) {
    if (parameter.shape.size() == 2 && is_named(parameter.name)) found.push_back(index);
    ++index;
  }
  return found;
}

// The live name of a tensor of this kind that the adapter changes, or an empty one.
std::string changed_name(const Container& tensors, bool (*is_named)(std::string_view)) {
  for (const auto& [wrapped, entry] : AdapterTensors(tensors).left()) {
    const bool is_weight = wrapped.ends_with(".weight") || is_adapters_own(wrapped);
    std::string name = is_weight ? adapted_module(wrapped) + ".weight" : "";
    if (is_named(name)) return name;
  }
  return "";
}

bool is_set(const Json& config, std::string_view key) {
  const Json* value = find_value(config, key);
  return value != nullptr && *value != false;
}

// A bare encoder and a classifier have no head for tokens.
bool lacks_head(const Json& config) {
  const Json* classes = find_value(config, "architectures");
  if (classes == nullptr || !classes->is_array() || classes->empty()) return false;
  return std::ranges::all_of(*classes, [](const Json& value) {
    const std::string name = value.is_string() ? value.get<std::string>() : "";
    return name.ends_with("Classification") ||
           (name.ends_with("Model") && name.find("Head") == std::string::npos);
  });
}

// transformers' own decoders that name their embedding so all call their head lm_head.
bool implies_lm_head(const Checkpoint& checkpoint, size_t embedding) {
  const std::string& name = checkpoint.model()[embedding].name;
  const std::string plain = LiveNames(checkpoint.model()).plain(name);
  return (plain == "embed_tokens.weight" || plain == "wte.weight") &&
         !name.starts_with(checkpoint.model().model_type()) &&
         !is_set(*checkpoint.config, "auto_map");
}

// With the head as its last parameter, which reads the embedding's values.
Checkpoint with_own_head(const Checkpoint& tied, size_t embedding) {
  const Model& model = tied.model();
  std::vector<Parameter> parameters = model.parameters();
  constexpr std::string_view kInner = "language_model.";
  Parameter& head = parameters.emplace_back(model[embedding]);
  head.name = fmt::format("{}{}", head.name.starts_with(kInner) ? kInner : "", kHeadName);
  return with_tied_copy(
      tied, std::make_shared<Model>(model.model_type(), model.settings(), std::move(parameters)),
      embedding, model.parameters().size());
}

void declare_untied(Checkpoint& checkpoint) {
  Json config = *checkpoint.config;
  config["tie_word_embeddings"] = false;
  if (const Json* text = find_value(config, "text_config"); text != nullptr && text->is_object()) {
    config["text_config"]["tie_word_embeddings"] = false;
  }
  checkpoint.config = std::make_shared<Json>(std::move(config));
  checkpoint.notes.emplace_back(kUntiedNote);
}

[[noreturn]] void fail_tied(const std::string& name) {
  fail(
      "the adapter changes {}, which this model may tie to other tensors, and Reloom cannot part "
      "them without its family. {}",
      name, kMergeWithPeft);
}

}  // namespace

Changes fit_carried_changes(const AdapterSettings& settings, const Container& tensors,
                            Checkpoint& checkpoint) {
  const Json& config = *checkpoint.config;
  const std::string changed_embedding = changed_name(tensors, is_embedding_name);
  const std::string changed_head = changed_name(tensors, is_head_name);
  const std::string& changed = changed_embedding.empty() ? changed_head : changed_embedding;
  const std::vector<size_t> embeddings = matrices_named(checkpoint.model(), is_embedding_name);
  const std::vector<size_t> heads = matrices_named(checkpoint.model(), is_head_name);
  // An encoder and a decoder share their embedding, whatever the config says of the head.
  const bool has_two_stacks = is_set(config, "is_encoder_decoder");
  if (has_two_stacks && !changed_embedding.empty()) fail_tied(changed);
  if (changed.empty() || declares_tie(config) == false ||
      (changed_head.empty() && heads.empty() && lacks_head(config))) {
    return find_carried_changes(settings, tensors, checkpoint);
  }
  if (has_two_stacks || embeddings.size() != 1 || heads.size() > 1) fail_tied(changed);

  const size_t embedding = embeddings[0];
  const LiveNames names(checkpoint.model());
  const std::string& head_name = heads.empty() ? changed_head : checkpoint.model()[heads[0]].name;
  if (head_name.empty() ? !implies_lm_head(checkpoint, embedding)
                        : names.plain(head_name) != kHeadName) {
    fail_tied(changed);
  }
  Checkpoint apart = heads.empty() ? with_own_head(checkpoint, embedding) : checkpoint;
  const size_t head = heads.empty() ? apart.model().parameters().size() - 1 : heads[0];
  Changes changes = find_carried_changes(settings, tensors, apart);
  // A head that is stored may have values of its own.
  if (heads.empty() || settings.ensures_tying) {
    if (apart.model()[head].shape != apart.model()[embedding].shape) fail_tied(changed);
    spread_over_tie(embedding, head, settings, changes);
  } else if (!changes.trained_rows.empty()) {
    // PEFT gives a tied head the embedding's trained rows, and the class decides if the config does
    // not.
    if (!declares_tie(config) || apart.model()[head].shape != apart.model()[embedding].shape)
      fail_tied(changed);
    spread_tokens_over_tie(embedding, head, changes);
  }
  if (Changes tied = changes; drop_head(tied, embedding, head)) {
    return heads.empty() ? tied : changes;
  }
  if (std::ranges::count(kTypesWithMoreTies, apart.model().model_type()) != 0) fail_tied(changed);
  checkpoint = std::move(apart);
  declare_untied(checkpoint);
  return changes;
}

}  // namespace reloom
