#include "layouts/towers.h"

#include "base/json.h"
#include "layouts/hf.h"
#include "layouts/megatron/layout.h"
#include "models/carried.h"
#include "models/modules/siglip.h"

namespace reloom {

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
  const Model model(settings);
  // Gemma 4's config may name no tower.
  if (std::ranges::all_of(model.parameters(), &Parameter::is_text)) return settings;
  const bool trains = settings.family->megatron.lacking.empty();
  const auto is_untrained = [&](size_t index) {
    return trains && !model[index].is_text() &&
           megatron_place_of(model, index).place.split == Split::kNoRank;
  };
  bool any = false;
  bool any_untrained = false;
  bool all_trained = true;
  const auto look_in = [&](const Layout& layout) {
    for (const StoredTensor& tensor : layout) {
      if (!is_of_tower(model, tensor)) continue;
      const bool untrained = is_untrained(tensor.pieces.front().parameter);
      all_trained &= !untrained;
      if (!has(tensor.name)) continue;
      any = true;
      any_untrained |= untrained;
    }
  };
  look_in(stored_hf_layout(model, has).layout);
  if (!any && trains) look_in(megatron_layout(model, {.layer_keys = LayerKeys::kPerLayer}));
  if (!any) settings.set(kTextAlone, true);
  if (any && !any_untrained && !all_trained) settings.set(kTrainedAlone, true);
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
