#include "api/state.h"
#include "base/json.h"
#include "layouts/megatron/layout.h"
#include "models/modules/moe.h"
#include "models/modules/score_head.h"

namespace reloom {

std::string Weights::describe() const {
  const Checkpoint& checkpoint = state_->checkpoint;
  const Source& source = *checkpoint.source;
  const Model& model = source.model();
  const Settings& settings = model.settings();
  int64_t values = 0;
  std::map<std::string, int64_t> encodings;
  for (size_t index = 0; const Parameter& parameter : source.model().parameters()) {
    values += parameter.values();
    encodings[std::string(source.storage(index++).origin.name())] += parameter.values();
  }
  int64_t bytes = 0;
  for (const auto& [name, tensor] : source.container()) {
    for (const Chunk& chunk : tensor.chunks)
      bytes += volume(chunk.box.shape) * size_of(tensor.dtype);
  }
  std::vector<std::string> companions;
  for (const auto& [name, path] : checkpoint.companions) companions.push_back(name);
  auto details = checkpoint.details;
  if (checkpoint.layer_keys) details["layer keys"] = name_of(*checkpoint.layer_keys);
  if (const ScoreHead head = score_head(settings); head.form != ScoreHead::kNone) {
    details["score head"] =
        fmt::format("{}, {} label{}", head.module(), head.labels, head.labels == 1 ? "" : "s");
  }
  Json facts = {
      {"path", checkpoint.path.string()},
      {"layout", checkpoint.layout},
      {"family", model.model_type()},
      {"layers", model.layers()},
      {"moe_layers", std::ranges::count(settings[kMoeLayers], 1)},
      {"hidden_size", settings[kHidden]},
      {"experts", settings[kExperts]},
      {"experts_per_token", settings[kExpertsPerToken]},
      {"vocab_size", settings[kVocab]},
      {"parameters", values},
      {"tensors", source.container().size()},
      {"bytes", bytes},
      {"encodings", encodings},
      {"set_aside", checkpoint.set_aside},
      {"details", details},
      {"companions", companions},
      {"notes", checkpoint.notes},
  };
  if (model.is_carried()) {
    for (const char* size :
         {"layers", "moe_layers", "hidden_size", "experts", "experts_per_token", "vocab_size"}) {
      facts[size] = nullptr;
    }
    facts["carried"] = true;
    facts["not_checked"] = {"that the tensors are the ones that the config implies", "their shapes",
                            "the config's settings"};
  }
  return json_text(facts);
}

}  // namespace reloom
