#include "models/families/qwen_rows.h"

#include "base/error.h"
#include "models/config.h"
#include "models/modules/attention_gate.h"
#include "models/modules/centred_norms.h"
#include "models/modules/delta_net.h"
#include "models/modules/multimodal_rope.h"
#include "models/modules/qwen_vision.h"
#include "models/modules/score_head.h"
#include "models/modules/shared_gate.h"
#include "models/modules/tower_keys.h"

namespace reloom {
namespace {

constexpr const char* kAttentionInterval = "full_attention_interval";

void read_sparse_step(const Json& config, Settings& s) {
  const int64_t step = read_size(config, "decoder_sparse_step");
  PerLayer moe;
  for (int64_t layer = 1; layer <= s[kLayers]; ++layer) moe.push_back(layer % step == 0 ? 1 : 0);
  if (const Json* dense = find_value(config, kMoeLayers.name)) {
    if (!dense->is_array()) fail("'mlp_only_layers' should be a list, not {}", json_brief(*dense));
    for (const Json& entry : *dense) {
      const auto layer = static_cast<size_t>(json_as<int64_t>(entry, kMoeLayers.name));
      if (layer < moe.size()) moe[layer] = 0;
    }
  }
  s.set(kMoeLayers, moe);
}

void write_sparse_step(const Settings& s, Json& config) {
  config["decoder_sparse_step"] = 1;
  Json& dense = config[kMoeLayers.name] = Json::array();
  for (int layer = 0; layer < s[kLayers]; ++layer) {
    if (!is_moe_layer(s, layer)) dense.push_back(layer);
  }
}

PerLayer types_at_interval(const Settings& s, int64_t interval) {
  PerLayer types = in_every_layer(s, kLinearAttention);
  for (int64_t layer = interval; layer <= s[kLayers]; layer += interval) {
    types[layer - 1] = kFullAttention;
  }
  return types;
}

void read_interval(const Json& config, Settings& s) {
  if (find_value(config, kLayerTypes.name) != nullptr) return;
  const bool stated = find_value(config, kAttentionInterval) != nullptr;
  s.set(kLayerTypes, types_at_interval(s, stated ? read_size(config, kAttentionInterval) : 4));
}

// SGLang goes by the interval alone.
void write_interval(const Settings& s, Json& config) {
  const PerLayer types = s[kLayerTypes];
  const int64_t interval = std::ranges::find(types, kFullAttention) - types.begin() + 1;
  config.erase(kAttentionInterval);
  if (types == types_at_interval(s, interval)) config[kAttentionInterval] = interval;
}

// transformers ignores the key, and engines do not.
void read_gate_type(const Json& config, Settings& s) {
  const auto type = optional_value<std::string>(config, "output_gate_type").value_or("silu");
  if (type != "silu" && type != "swish") s.foreign["output_gate_type"] = foreign_text(type);
}

// The multimodal keys of the object that transformers takes.
Json section_keys(const Json& config) {
  Json keys = Json::object();
  const Json* object = find_value(config, kRopeScaling);
  if (object == nullptr || object->empty()) object = find_value(config, "rope_parameters");
  for (const std::string_view key : {kRopeSections.name, kSectionsAlternate.name}) {
    const Json* value = object == nullptr ? nullptr : find_value(*object, key);
    if (value != nullptr) keys[key] = *value;
  }
  return keys;
}

void respell_as_parameters(Json& config) {
  Json object = config[kRopeScaling];
  config.erase(kRopeScaling);
  for (const std::string_view key : {kTheta.name, kRotaryShare.name}) {
    if (config.contains(key)) object[key] = config[key];
  }
  config.erase(kTheta.name);
  config["rope_parameters"] = std::move(object);
}

ConfigRow key_or(const AnySetting& setting, int64_t unstated) {
  const ConfigRow row = key(setting);
  return {[&setting, row, unstated](const Json& config, Settings& s) {
            s.set_value(setting, unstated);
            if (find_value(config, setting.name) != nullptr) row.read(config, s);
          },
          row.write};
}

void read_tower_keys(const Json& config, Settings& s) {
  const Json* vision = find_value(config, kVitConfig);
  if (vision == nullptr) fail_missing_key(kVitConfig);
  read_vit_config(*vision, s.family->has(modules::deepstack()), s);
}

void write_tower_keys(const Settings& s, Json& config) {
  config.emplace(kVitConfig, Json::object());
  write_vit_config(s, config[kVitConfig]);
  config[s.family->config_root].emplace("model_type", fmt::format("{}_text", s.family->model_type));
}

}  // namespace

ConfigRow qwen_expert_keys() {
  // transformers 4 ignores the second spelling.
  return all_of({key(kExperts, "num_experts num_local_experts"), key(kExpertWidth),
                 key(kExpertsPerToken), ConfigRow{read_sparse_step, write_sparse_step}});
}

ConfigRow qwen_shared_keys() { return all_of({key(kSharedWidth), fixed(kSharedGate, true)}); }

ConfigRow delta_net_keys() {
  return all_of({ConfigRow{read_interval, write_interval}, layer_types(always, kLinearAttention),
                 key_or(kDeltaKeyHeads, 16), key_or(kDeltaKeyDim, 128),
                 key_or(kDeltaValueHeads, 32), key_or(kDeltaValueDim, 128),
                 key_or(kDeltaConvWidth, 4), ConfigRow{read_gate_type}, attention_bias(),
                 fixed(kQkNorm, true), fixed(kOutputGate, true), fixed(kCentredNorms, true)});
}

ConfigRow sectioned_rope_keys(std::optional<double> default_share, RopeSpelling spelling,
                              std::string_view default_sections) {
  const ConfigRow rope = rope_keys(default_share);
  const auto read = [=](const Json& config, Settings& s) {
    rope.read(config, s);
    if (default_sections.empty()) return;
    const Json keys = section_keys(config);
    const Json sections = keys.value(kRopeSections.name, parse_json(default_sections));
    s.set(kRopeSections, read_rope_sections(sections, kRopeSections.name));
    copy_setting(keys, kSectionsAlternate.name, kSectionsAlternate, s);
  };
  const auto write = [=](const Settings& s, Json& config) {
    if (has_foreign_rope(s)) return;
    Json keys = section_keys(config);
    if (s.has(kRopeSections)) {
      keys[kRopeSections.name] = parse_json(s[kRopeSections]);
      keys[kSectionsAlternate.name] = s[kSectionsAlternate];
    }
    rope.write(s, config);
    Json& object = config[kRopeScaling];
    if (object.is_null()) object = {{"rope_type", "default"}};
    object.update(keys);
    if (spelling == RopeSpelling::kParameters) respell_as_parameters(config);
  };
  return {read, write};
}

Family with_qwen_tower(Family text, VisionTokens defaults) {
  text.modules.insert(std::ranges::find(text.modules, &modules::mtp()),
                      {&modules::multimodal_rope(), &modules::qwen_vision()});
  text.config_root = "text_config";
  // transformers ties the head by the outer key alone, whatever text_config says.
  text.outer_config = {key(kTied),
                       {read_tower_keys, write_tower_keys},
                       {read_tower_rope_type},
                       key_or(kVitImageToken, defaults.image),
                       key_or(kVitVideoToken, defaults.video),
                       key_or(kVitStartToken, defaults.start),
                       key_or(kVitEndToken, defaults.end)};
  text.beyond = beyond_qwen;
  text.stems = qwen_stems(true);
  text.megatron.root = "language_model.";
  text.megatron.stems[static_cast<size_t>(Tower::kVision)].side_layers =
      "decoder.deepstack_merger_list.";
  return text;
}

void finish_multimodal_provider(const Json& config, Json& model) {
  for (const char* name : {"bos_token_id", "eos_token_id"}) {
    if (config.at("text_config").contains(name)) model[name] = config.at("text_config").at(name);
  }
  model[kVitConfig]["dtype"] = model["params_dtype"];
}

std::vector<const Module*> delta_net_modules(bool experts) {
  std::vector all = {&modules::decoder(),
                     &modules::centred_norms(),
                     &modules::delta_net(),
                     &modules::attention(),
                     &modules::attention_gate(),
                     &modules::rope(),
                     &modules::mlp(),
                     &modules::mtp()};
  if (experts) all.insert(all.end() - 1, {&modules::moe(), &modules::shared_gate()});
  return all;
}

std::string beyond_qwen(const Json& config) {
  const Json* nested = find_value(config, "text_config");
  const Json& text = nested == nullptr ? config : *nested;
  const Json* classes = find_value(config, "architectures");
  if (classes != nullptr && classes->is_array() && !classes->empty()) {
    const auto name = json_as<std::string>(classes->front(), "architectures");
    // The model without its head.
    if (name.ends_with("Model") && !stated_head(config).replaces()) {
      return fmt::format("the class {}", json_brief(classes->front()));
    }
  }
  if (nested != nullptr && find_value(config, kVitConfig) == nullptr) {
    return "a form with no vision_config";
  }
  if (optional_value<int64_t>(text, "mtp_num_hidden_layers") > 1) {
    return "a second layer of multi-token prediction";
  }
  // transformers builds dense layers for the first two, and empty tensors for the last.
  for (const char* size : {"num_experts", "num_local_experts", "shared_expert_intermediate_size"}) {
    const Json* value = find_value(text, size);
    if (value != nullptr && *value == 0) return fmt::format("'{}' as 0", size);
  }
  // Engines build other parameters for these.
  return first_departure(text, R"({"attn_output_gate": true, "layer_scale": false,
                                   "mtp_use_dedicated_embeddings": false})");
}

// The second spellings are those of Automodel's modules.
Places qwen_names(Places own) {
  const Places rows = {
      {"embed_tokens.*", "embedding"},
      {"norm.*", "final_norm"},
      {"/lm_head.*", "head"},
      {"mlp.shared_expert.gate_proj.* mlp.shared_experts.gate_proj.*", "shared.gate"},
      {"mlp.shared_expert.up_proj.* mlp.shared_experts.up_proj.*", "shared.up"},
      {"mlp.shared_expert.down_proj.* mlp.shared_experts.down_proj.*", "shared.down"},
      {"mlp.shared_expert_gate.*", "shared.weigher"},
      {"linear_attn.conv1d.*", "delta.conv_q delta.conv_k delta.conv_v"},
      {"linear_attn.A_log linear_attn._fp32_params.A_log", "delta.a_log"},
      {"linear_attn.dt_bias linear_attn._fp32_params.dt_bias", "delta.dt_bias"},
      {"linear_attn.norm.*", "delta.out_norm"},
      {"linear_attn.out_proj.*", "delta.out"},
      {"/mtp.pre_fc_norm_embedding.* enorm.*", "mtp.embedding_norm"},
      {"/mtp.pre_fc_norm_hidden.* hnorm.*", "mtp.hidden_norm"},
      {"/mtp.fc.* eh_proj.*", "mtp.merge"},
      {"/mtp.norm.* final_layernorm.*", "mtp.final_norm"},
      // Where the rows of fused experts leave those of multi-token prediction.
      {"mlp.experts.{}.gate_proj.*", "experts.gate"},
      {"mlp.experts.{}.up_proj.*", "experts.up"},
      {"mlp.experts.{}.down_proj.*", "experts.down"},
      {"patch_embed.proj.*", "vision.patch"},
      {"pos_embed.*", "vision.positions"},
      {"norm1.*", "attn.norm"},
      {"attn.qkv.*", "attn.q attn.k attn.v"},
      {"attn.proj.*", "attn.out"},
      {"norm2.*", "ffn.norm"},
      {"mlp.linear_fc1.*", "ffn.up"},
      {"mlp.linear_fc2.*", "ffn.down"},
      {"merger.norm.*", "vision.merger.norm"},
      {"merger.linear_fc1.*", "vision.merger.up"},
      {"merger.linear_fc2.*", "vision.merger.down"},
      {"norm.*", "deepstack.norm"},
      {"linear_fc1.*", "deepstack.up"},
      {"linear_fc2.*", "deepstack.down"},
  };
  own.insert(own.end(), rows.begin(), rows.end());
  Places names = usual_names(std::move(own));
  // Qwen's multi-token prediction uses the model's own.
  std::erase_if(names, [](const Place& place) {
    return place.parts == "mtp.embedding" || place.parts == "mtp.head";
  });
  return names;
}

std::vector<ExpertRows> fused_experts(bool transposed) {
  std::vector<ExpertRows> forms = usual_experts();
  ExpertRows released = *std::ranges::find(forms, ExpertForm::kInMemory, &ExpertRows::form);
  released.form = ExpertForm::kSaved;
  for (Place& place : released.places) {
    place.transposed = transposed;
    place.when = [](const Settings& s, int layer) {
      return layer < s[kLayers] || s[kMtpFusedExperts];
    };
  }
  forms.front().form = ExpertForm::kApart;
  forms.insert(forms.begin(), std::move(released));
  return forms;
}

// The last spellings are what some versions of transformers 5 save by mistake.
std::array<Stem, kTowers> qwen_stems(bool multimodal) {
  return {{{.layers = "layers.",
            .root = multimodal ? "model.language_model. model. "
                                 "model.language_model.language_model.language_model."
                               : "model. model.language_model."},
           {.layers = "mtp.layers."},
           {.layers = "blocks.",
            .root = "model.visual. model.language_model.visual.",
            .side_layers = "deepstack_merger_list."}}};
}

}  // namespace reloom
