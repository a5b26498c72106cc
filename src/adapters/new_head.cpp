#include "adapters/new_head.h"

#include <memory>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "layouts/resolver.h"
#include "models/family.h"

namespace reloom {
namespace {

bool is_of_head(const Parameter& parameter, const Model& model) {
  const bool language = parameter.use == Use::kHead && !parameter.is_mtp();
  return parameter.name.starts_with("score") || (language && !model.find(parameter.name));
}

std::shared_ptr<const Source> with_head(const Source& source,
                                        const std::shared_ptr<const Model>& model,
                                        const Container& head) {
  Layout layout;
  Container container = source.container();
  for (StoredTensor tensor : source.layout()) {
    std::erase_if(tensor.pieces, [&](const Piece& piece) {
      return piece.parameter != Piece::kPadding &&
             is_of_head(source.model()[piece.parameter], *model);
    });
    if (tensor.pieces.empty()) {
      for (const std::string& key : tensor.keys()) container.erase(key);
      continue;
    }
    for (Piece& piece : tensor.pieces) {
      if (piece.parameter == Piece::kPadding) continue;
      piece.parameter = model->index(source.model()[piece.parameter].name);
    }
    layout.push_back(std::move(tensor));
  }
  for (const char* name : {"score", "score.bias"}) {
    const auto index = model->find(name);
    const auto placed =
        index ? placed_with(*model, *index, {model->settings().family->hf}) : std::nullopt;
    if (placed) add_resolved(*model, *placed, Stem{}, {}, layout);
  }
  container.insert(head.begin(), head.end());
  return std::make_shared<Source>(model, std::move(layout), std::move(container));
}

}  // namespace

void put_head(const ScoreHead& head, const Container& tensors, Checkpoint& checkpoint) {
  Settings settings = checkpoint.model().settings();
  Json config = *checkpoint.config;
  state_head(head, checkpoint.model().family("a score head"), config);
  read_score_keys(config, settings);
  const auto model = std::make_shared<const Model>(settings);
  checkpoint.config = std::make_shared<Json>(std::move(config));
  checkpoint.source = with_head(*checkpoint.source, model, tensors);
  if (checkpoint.unmerged) checkpoint.unmerged = with_head(*checkpoint.unmerged, model, tensors);
}

void take_adapters_head(const Container& adapter, Checkpoint& base) {
  const auto weight = adapter.find("base_model.model.score.weight");
  if (weight == adapter.end() || weight->second.shape.size() != 2 || base.model().is_carried())
    return;
  const auto bias = adapter.find("base_model.model.score.bias");
  const bool biased = bias != adapter.end();
  const ScoreHead own = score_head(base.model().settings());
  const int64_t labels = weight->second.shape[0];
  if (own.replaces() && own.labels == labels && own.bias == biased && !own.renamed) return;
  const ScoreHead head{biased ? ScoreHead::kToken : ScoreHead::kSequence, labels, biased};
  Container tensors = {{"score.weight", weight->second}};
  if (biased) tensors["score.bias"] = bias->second;
  put_head(head, tensors, base);
  base.notes.push_back(
      fmt::format("the adapter's score takes the place of the base's head, so the config names {}",
                  json_brief(base.config->at("architectures").front())));
}

}  // namespace reloom
