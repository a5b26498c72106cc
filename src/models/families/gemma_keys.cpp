#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "base/text.h"
#include "models/carried.h"
#include "models/config.h"
#include "models/families/gemma.h"
#include "models/modules/activation.h"
#include "models/modules/layer_inputs.h"
#include "models/modules/score_head.h"
#include "models/modules/tower_keys.h"
#include "models/modules/two_layer_types.h"

namespace reloom {
namespace {

constexpr const char* kGemmaActivationKey = "hidden_activation";
constexpr const char* kPeriodKey = "sliding_window_pattern";
constexpr const char* kOverridesKey = "per_layer_config";

PerLayer full_every(int64_t period, int64_t layers) {
  PerLayer types(static_cast<size_t>(layers), kSlidingAttention);
  for (int64_t layer = period - 1; layer < layers; layer += period) types[layer] = kFullAttention;
  return types;
}

void read_gemma(const Json& config, Settings& s) {
  s.set(kEmbeddingScale, std::sqrt(static_cast<double>(s[kHidden])));
  const auto name = optional_value<std::string>(config, kGemmaActivationKey);
  if (name && name != kTanhGelu && name != "gelu_new" && name != "gelu_fast") {
    s.foreign[kGemmaActivationKey] = foreign_text(*name);
  }
  if (find_value(config, kWindow.name) != nullptr) s.set(kWindow, read_size(config, kWindow.name));
}

void write_gemma(const Settings& s, Json& config) {
  config.emplace(kGemmaActivationKey, kTanhGelu);
  if (s[kWindow] > 0) config[kWindow.name] = s[kWindow];
}

void read_gemma3(const Json& config, Settings& s) {
  s.set(kScoreScale, 1 / std::sqrt(s[kQueryScalar]));
  if (find_value(config, kLayerTypes.name) != nullptr) return;
  s.set(kLayerTypes, full_every(read_size(config, kPeriodKey), s[kLayers]));
}

void write_gemma3(const Settings& s, Json& config) {
  // transformers takes only a whole number.
  if (const double scalar = s[kQueryScalar]; scalar == std::floor(scalar) && scalar < 0x1p53) {
    config[kQueryScalar.name] = static_cast<int64_t>(scalar);
  }
  // Its first versions with Gemma 3 knew only the period.
  const PerLayer types = s[kLayerTypes];
  const int64_t period = std::ranges::find(types, kFullAttention) - types.begin() + 1;
  if (types != full_every(optional_value<int64_t>(config, kPeriodKey).value_or(6), s[kLayers]) &&
      types == full_every(period, s[kLayers])) {
    config[kPeriodKey] = period;
  }
}

void read_gemma4_layers(const Json& config, Settings& s) {
  PerLayer types =
      find_value(config, kLayerTypes.name) == nullptr ? full_every(6, s[kLayers]) : s[kLayerTypes];
  types.back() = kFullAttention;  // As transformers makes it.
  s.set(kLayerTypes, types);
}

// What transformers 5 saves in place of the full layers' sizes. Empty if it says more than those.
std::optional<Json> sizes_of_full_layers(const Json& config, const Settings& s) {
  const Json usual = {{kHeadDim.name, s[kHeadDim]}, {kKvHeads.name, s[kKvHeads]}};
  std::vector<Json> layers(static_cast<size_t>(s[kLayers]), usual);
  const Json& overrides = config.at(kOverridesKey);
  if (!overrides.is_null() && !overrides.is_object()) return std::nullopt;
  for (const auto& item : overrides.items()) {
    const auto layer = parse_count(item.key());
    if (!layer || *layer >= s[kLayers] || !item.value().is_object()) return std::nullopt;
    layers[*layer].update(item.value());
  }
  for (int layer = 0; layer < s[kLayers]; ++layer) {
    if (layers[layer] != (slides(s, layer) ? usual : layers.back())) return std::nullopt;
  }
  return layers.back().size() == usual.size() ? std::optional(layers.back()) : std::nullopt;
}

void read_full_layers(const Json& config, Settings& s) {
  if (config.contains(kOverridesKey)) {
    const std::optional<Json> sizes = sizes_of_full_layers(config, s);
    if (!sizes) fail("'{}' gives more than the sizes of all full layers' heads", kOverridesKey);
    s.set(kFullHeadDim, read_size(*sizes, kHeadDim.name));
    return s.set(kFullKvHeads, read_size(*sizes, kKvHeads.name));
  }
  s.set(kFullHeadDim, read_size(config, kFullHeadDim.name));
  const bool own = s[kKeysAsValues] && find_value(config, kFullKvHeads.name) != nullptr;
  s.set(kFullKvHeads, own ? read_size(config, kFullKvHeads.name) : s[kKvHeads]);
}

void write_full_layers(const Settings& s, Json& config) {
  config.erase(kOverridesKey);
  config[kFullHeadDim.name] = s[kFullHeadDim];
  if (!s[kKeysAsValues] && s[kFullKvHeads] == s[kKvHeads]) return;
  config[kFullKvHeads.name] = s[kFullKvHeads];
  if (s[kKeysAsValues]) return;
  // Without `attention_k_eq_v`, transformers ignores that key.
  for (int layer = 0; layer < s[kLayers]; ++layer) {
    if (slides(s, layer)) continue;
    config[kOverridesKey][std::to_string(layer)] = {{kHeadDim.name, s[kFullHeadDim]},
                                                    {kKvHeads.name, s[kFullKvHeads]}};
  }
}

ConfigRow gemma4_experts() {
  // The dense MLP is the shared expert.
  const ConfigRow keys =
      all_of({key(kExperts), key(kExpertsPerToken, "top_k_experts"),
              key(kExpertWidth, "moe_intermediate_size expert_intermediate_size"),
              key(kSharedWidth, kDenseWidth.name), fixed(kNormalizeTopK, true)});
  return {[keys](const Json& config, Settings& s) {
            if (!is_on(config, "enable_moe_block")) return;
            s.set(kMoeLayers, in_every_layer(s, kExpertMlp));
            keys.read(config, s);
          },
          [keys](const Settings& s, Json& config) {
            config["enable_moe_block"] = has_moe_layers(s);
            if (has_moe_layers(s)) keys.write(s, config);
          }};
}

ConfigRow bidirectional_images() {
  return {[](const Json& config, Settings& s) {
            const Json* value = find_value(config, kImagesSeenWhole.name);
            s.set(kImagesSeenWhole, value != nullptr && *value == "vision");
            if (value == nullptr || s[kImagesSeenWhole]) return;
            s.foreign[std::string(kImagesSeenWhole.name)] = foreign_text(*value);
          },
          [](const Settings& s, Json& config) {
            if (s.foreign.contains(std::string(kImagesSeenWhole.name))) return;
            config[kImagesSeenWhole.name] = s[kImagesSeenWhole] ? Json("vision") : Json();
          }};
}

ConfigRow layer_input_keys() {
  return {[](const Json& config, Settings& s) {
            const bool any = find_value(config, kLayerInputWidth.name) != nullptr;
            s.set(kLayerInputWidth, any ? read_count(config, kLayerInputWidth.name) : 0);
            if (has_layer_inputs(s)) key(kLayerInputVocab).read(config, s);
          },
          [](const Settings& s, Json& config) {
            config[kLayerInputWidth.name] = s[kLayerInputWidth];
            if (has_layer_inputs(s)) config[kLayerInputVocab.name] = s[kLayerInputVocab];
          }};
}

ConfigRow gemma4_layer_types() { return all_of({layer_types(always), {read_gemma4_layers}}); }

}  // namespace

ConfigRow gemma_keys() {
  return all_of({decoder_keys(),
                 head_keys(),
                 attention_bias(),
                 fixed(kQkNorm, true),
                 fixed(kActivation, std::string(kTanhGelu)),
                 {read_gemma, write_gemma}});
}

ConfigRow cap_key(const Real& cap, std::string_view name) {
  return {
      [=](const Json& config, Settings& s) {
        s.set(cap, find_value(config, name) == nullptr ? 0 : read_positive(config, name));
      },
      [=](const Settings& s, Json& config) { config[name] = s[cap] == 0 ? Json() : Json(s[cap]); }};
}

ConfigRow gemma3_keys() {
  return all_of({gemma_keys(),
                 fixed(kCentredNorms, true),
                 key(kQueryScalar),
                 layer_types(always),
                 {read_gemma3, write_gemma3},
                 global_and_local_rope(),
                 cap_key(kUnusedScoreCap, kUnusedScoreCap.name),
                 only(kImagesSeenWhole.name, "false"),
                 only(kOverridesKey, "{}")});
}

ConfigRow gemma4_keys() {
  return all_of({gemma_keys(),
                 fixed(kScoreScale, 1.0),
                 fixed(kValueNorm, true),
                 gemma4_layer_types(),
                 key(kKeysAsValues),
                 {read_full_layers, write_full_layers},
                 key(kSharingLayers),
                 key(kDoubleWide),
                 rope_by_layer_type(),
                 layer_input_keys(),
                 gemma4_experts(),
                 cap_key(kLogitCap, kLogitCap.name),
                 bidirectional_images()});
}

ConfigRow outer_tie() {
  return {[](const Json& config, Settings& s) {
            if (config.contains(kTied.name)) s.set(kTied, is_on(config, kTied.name));
          },
          key(kTied).write};
}

ConfigRow tower_keys(std::string_view name, std::string_view type, const Module& tower,
                     const Switch* present) {
  return {[=, &tower](const Json& config, Settings& s) {
            if (present != nullptr) s.set(*present, find_value(config, name) != nullptr);
            if (tower.when(s)) read_keys_by_path(config, tower, s);
          },
          [=, &tower](const Settings& s, Json& config) {
            Json& own = config[name];
            if (!tower.when(s)) {
              own = nullptr;
              return;
            }
            own.emplace("model_type", type);
            write_keys_by_path(s, tower, config);
          }};
}

ConfigRow with_image_token_index(const ConfigRow& row) {
  static constexpr const char* kId = "image_token_id";
  static constexpr const char* kIndex = "image_token_index";
  // In transformers the first wins.
  const auto with_id = [](Json config) {
    if (const Json* index = find_value(config, kIndex)) config.emplace(kId, Json(*index));
    return config;
  };
  return {[=](const Json& config, Settings& s) { row.read(with_id(config), s); },
          [=](const Settings& s, Json& config) {
            config = with_id(config);
            row.write(s, config);
            rename_field(config, kId, kIndex);
          }};
}

std::string beyond_gemma(const Json& config) {
  const Family& family = *find_family(required_value<std::string>(config, "model_type"));
  const Json* classes = find_value(config, "architectures");
  if (classes != nullptr && classes->is_array() && !classes->empty() &&
      classes->front() != family.class_name && !stated_head(config).replaces()) {
    return fmt::format("the class {}", json_brief(classes->front()));
  }
  constexpr std::array kKnown = {"gemma3_text", "siglip_vision_model", "gemma4_text",
                                 "gemma4_vision", "gemma4_audio"};
  for (const char* part : {"text_config", "vision_config", "audio_config"}) {
    const Json* own = find_value(config, part);
    const Json* type = own == nullptr ? nullptr : find_value(*own, "model_type");
    if (type == nullptr ||
        std::ranges::count(kKnown, *type, [](const char* name) { return Json(name); }) > 0)
      continue;
    return fmt::format("a {} of the type {}", part, json_brief(*type));
  }
  return "";
}

std::string beyond_gemma4(const Json& config) {
  if (std::string found = beyond_gemma(config); !found.empty()) return found;
  Json keys = parse_json(find_family("gemma4_text")->defaults);
  keys.update(text_config(config));
  Settings s;
  try {
    all_of({decoder_keys(), head_keys(), gemma4_layer_types(), key(kSharingLayers)}).read(keys, s);
  } catch (const Error&) {
    return "";  // Reading the config reports it, and carrying need not.
  }
  if (keys.contains(kOverridesKey) && !sizes_of_full_layers(keys, s)) {
    return "a per_layer_config that gives more than the sizes of all full layers' heads";
  }
  const bool wide = is_on(keys, kDoubleWide.name) && s[kSharingLayers] > 0;
  return wide && is_on(keys, "enable_moe_block") ? "use_double_wide_mlp beside experts" : "";
}

Places gemma_names(std::string_view head, Places own) {
  own.insert(own.end(), {{head, "head"},
                         {"embed_tokens.*", "embedding"},
                         {"norm.*", "final_norm"},
                         {"post_attention_layernorm.*", "attention.post_norm"},
                         {"pre_feedforward_layernorm.*", "mlp.norm"},
                         {"post_feedforward_layernorm.*", "mlp.post_norm"}});
  return usual_names(std::move(own));
}

void finish_gemma_provider(const Json& config, Json& provider) {
  const std::string dtype = target_name(provider.at("params_dtype"), "params_dtype");
  for (const char* part : {"text_config", "vision_config", "audio_config"}) {
    if (find_value(provider, part) != nullptr)
      provider[part]["dtype"] = dtype.substr(dtype.find('.') + 1);
  }
  const bool third = config.at("model_type") == "gemma3";
  const auto copy = [](const Json& from, std::string_view name, Json& to, std::string_view field) {
    if (const auto id = optional_value<int64_t>(from, name)) to[field] = *id;
  };
  copy(config, "image_token_id", provider, "image_token_id");
  if (third) {
    copy(config, "image_token_index", provider, "image_token_id");
    copy(config, "boi_token_index", provider, "vision_start_token_id");
    return copy(config, "eoi_token_index", provider, "vision_end_token_id");
  }
  for (const char* name : {"video_token_id", "audio_token_id", "vision_soft_tokens_per_image"}) {
    copy(config, name, provider, name);
  }
  copy(text_config(config), "pad_token_id", provider["text_config"], "pad_token_id");
}

}  // namespace reloom
