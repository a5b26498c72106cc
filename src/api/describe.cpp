#include "api/state.h"
#include "base/json.h"
#include "layouts/megatron/layout.h"
#include "models/modules/moe.h"
#include "source/fp8_source.h"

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
    encodings[std::string(name_of(source.storage(index++).origin))] += parameter.values();
  }
  int64_t bytes = 0;
  size_t scales = 0;
  for (const SourceChunk& chunk : source.chunks()) {
    const auto* fp8 = dynamic_cast<const Fp8Blob*>(&chunk.blob());
    scales += fp8 == nullptr ? 0 : 1;
    bytes += fp8 == nullptr ? volume(chunk.box().shape) * size_of(chunk.dtype())
                            : fp8->codes().chunks[0].length + fp8->scales().chunks[0].length;
  }
  std::vector<std::string> companions;
  for (const auto& [name, path] : checkpoint.companions) companions.push_back(name);
  auto details = checkpoint.details;
  if (checkpoint.layer_keys) details["layer keys"] = name_of(*checkpoint.layer_keys);
  return json_text({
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
      {"tensors", source.container().size() + scales},
      {"bytes", bytes},
      {"encodings", encodings},
      {"set_aside", checkpoint.set_aside},
      {"details", details},
      {"companions", companions},
      {"notes", checkpoint.notes},
  });
}

}  // namespace reloom
