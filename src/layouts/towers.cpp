#include "layouts/towers.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "layouts/hf.h"
#include "layouts/megatron/layout.h"
#include "models/builder.h"
#include "models/carried.h"
#include "models/config.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"

namespace reloom {
namespace {

std::vector<std::string> megatron_spellings(const Model& towers, size_t index) {
  constexpr LayerKeys kKeys = LayerKeys::kPerLayer;
  const Parameter& parameter = towers[index];
  const Stem stem = megatron_stem(towers, parameter.tower, kKeys);
  const auto number = is_stacked(stem, kKeys) ? std::nullopt : std::optional(parameter.layer);
  return spellings(prefixes_of(parameter, stem, number), megatron_place_of(towers, index).names());
}

}  // namespace

bool is_multimodal(const Settings& settings) {
  return settings.family != nullptr && !settings.family->config_root.empty();
}

bool is_of_tower(const Model& model, const StoredTensor& tensor) {
  const size_t first = tensor.pieces.front().parameter;
  return first != Piece::kPadding && !model[first].is_text();
}

Settings with_held_towers(Settings settings, const HasTensor& has) {
  if (!is_multimodal(settings)) return settings;
  settings.erase(kTextAlone);
  const Model towers(std::string(settings.family->model_type), settings,
                     ModelBuilder::build_towers(settings));
  if (towers.parameters().empty()) return settings;  // A config need not name one.
  const bool trains = settings.family->megatron.lacking.empty();
  const auto is_held = [&](size_t index) {
    return std::ranges::any_of(hf_spellings(towers, index), has) ||
           (trains && std::ranges::any_of(megatron_spellings(towers, index), has));
  };
  std::vector<size_t> trained;
  std::vector<size_t> untrained;
  for (size_t index = 0; index < towers.parameters().size(); ++index) {
    const bool on_no_rank =
        trains && megatron_place_of(towers, index).place.split == Split::kNoRank;
    (on_no_rank ? untrained : trained).push_back(index);
  }
  if (std::ranges::any_of(untrained, is_held)) return settings;
  if (std::ranges::none_of(trained, is_held)) {
    settings.set(kTextAlone, true);
  } else if (!untrained.empty()) {
    settings.set(kTrainedAlone, true);
  }
  return settings;
}

bool is_text_of(const Json& text, const Json& whole) {
  if (!has_family(text) || !has_family(whole)) return false;
  const Family& own = *find_family(required_value<std::string>(text, "model_type"));
  const Family& outer = *find_family(required_value<std::string>(whole, "model_type"));
  const Json* inner = outer.config_root.empty() ? nullptr : find_value(whole, outer.config_root);
  if (inner == nullptr || !own.config_root.empty()) return false;
  const Family* named = find_family(optional_value<std::string>(*inner, "model_type").value_or(""));
  return named != nullptr && named->class_name == own.class_name;
}

Json with_text_config(const Json& whole, const Json& text) {
  const Family& family = *find_family(required_value<std::string>(whole, "model_type"));
  Json config = whole;
  config.erase("quantization_config");
  if (const ScoreHead head = score_head(read_config(text)); head.form != ScoreHead::kNone) {
    copy_head(text, config);
    config.erase("architectures");
    state_head(head, family, config);
  }
  Json& inner = config[family.config_root] = text;
  inner.erase("architectures");
  for (const std::string_view key : {kTied.name, std::string_view{"quantization_config"}}) {
    if (const Json* value = find_value(text, key)) config[key] = *value;
  }
  config[family.config_root].erase("quantization_config");
  return config;
}

void require_towers(const Model& model) {
  if (!model.settings()[kTextAlone]) return;
  fail(
      "the checkpoint holds only the language model of {}, so a folder made of it would load with "
      "its towers missing. To restore them, give the base model's folder, with its weights, as "
      "--config",
      model.model_type());
}

}  // namespace reloom
