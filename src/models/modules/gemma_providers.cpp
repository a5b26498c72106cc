// What Gemma 3 and Gemma 4 add to attention, as Megatron-Bridge's providers state it.

#include <cmath>

#include "base/made_once.h"
#include "models/family.h"
#include "models/modules/clipped_towers.h"
#include "models/modules/layer_inputs.h"
#include "models/modules/moe.h"
#include "models/modules/two_layer_types.h"

namespace reloom {
namespace {

// Bridge fixes the epsilon of some norms. Up to 1e-5, as in every release, that moves little.
void check_fixed_epsilon(const Settings& s, std::string_view norms, double fixed, Launch& launch) {
  if (same_value(s[kNormEps], fixed)) return;
  const std::string what = fmt::format("the rms_norm_eps of {} in the norms {}, where it has {}",
                                       s[kNormEps], norms, fixed);
  refuse_ignored(s[kNormEps] > 1e-5 && !same_value(s[kNormEps], 1e-5), what, launch);
  launch.notes.push_back("Megatron-Bridge ignores " + what);
}

void respell_gemma3(Json& fields) {
  respell_layer_types(fields, "interleaved_attn_pattern");
  rename_field(fields, "rope_scaling_factor", "seq_len_interpolation_factor");
  rename_field(fields, "softmax_scale", "scale of the scores");
  for (const char* unused : {"rotary_percent", "rope_scaling"}) fields.erase(unused);
}

void read_gemma3_fields(const Json& fields, Settings& stated) {
  if (!stated.has(kLayers)) return;
  for (const Real* cap : {&kLogitCap, &kUnusedScoreCap, &kUnusedLogitCap}) stated.set(*cap, 0);
  const auto scale = optional_value<double>(fields, "scale of the scores");
  if (scale && *scale <= 0) refuse_field("softmax_scale", *scale, "scores that are not scaled up");
  const double scalar = scale ? 1 / (*scale * *scale) : static_cast<double>(stated[kHeadDim]);
  stated.set(kQueryScalar, same_value(scalar, std::round(scalar)) ? std::round(scalar) : scalar);
}

void write_gemma3_fields(const Settings& s, Launch& launch) {
  write_layer_types(s, launch);
  launch.fields.update({{"interleaved_attn_pattern", interleaved_pattern(s)},
                        {"rope_scaling_factor", s[kRopeFactor]},
                        {"softmax_scale", s[kScoreScale]}});
  require_rope_of_provider(s, true, launch);
  check_fixed_epsilon(s, "after attention and the MLP", 1e-5, launch);
  refuse_ignored(s[kTurningShare] != 1, "proportional RoPE", launch);
  refuse_ignored(s[kLogitCap] != 0 || s[kUnusedLogitCap] != 0, kLogitCap.name, launch);
  refuse_ignored(s[kUnusedScoreCap] != 0, kUnusedScoreCap.name, launch);
}

bool shares_any_keys(const Settings& s) { return s[kSharingLayers] > 0; }

// The dense provider has names of its own.
void respell_gemma4(Json& fields) {
  const bool dense = optional_value<int64_t>(fields, "num_moe_experts").value_or(0) == 0;
  if (dense) fields.erase("rotary_base");
  respell_layer_types(fields, dense ? "window_attn_skip_freq" : "interleaved_attn_pattern");
  rename_field(fields, "full_attention_rope_base", "rotary_base");
  rename_field(fields, "full_attention_rope_partial_factor", "global_rotary_percent");
  rename_field(fields, "global_kv_channels", "global_head_dim");
  rename_field(fields, "num_global_query_groups", "num_global_key_value_heads");
  if (const auto scale = optional_value<double>(fields, "softmax_scale"); scale.value_or(1) != 1) {
    refuse_field("softmax_scale", *scale, "scaled attention scores");
  }
  if (optional_value<bool>(fields, "scale_embeddings_by_hidden_size") == false) {
    refuse_field("scale_embeddings_by_hidden_size", false, "an embedding that is not scaled");
  }
  for (const char* unused : {"softmax_scale", "rotary_percent", "rope_scaling"})
    fields.erase(unused);
  if (dense) fields["qk_layernorm"] = true;
  fields["moe_router_pre_softmax"] = false;  // The router normalises the weights again.
}

void read_gemma4_fields(const Json& fields, Settings& stated) {
  if (!stated.has(kFullKvHeads) && stated.has(kKvHeads)) stated.set(kFullKvHeads, stated[kKvHeads]);
  const auto share = optional_value<double>(fields, "global_rotary_percent");
  if (share && stated.has(kFullHeadDim)) {
    stated.set(kTurningShare, plain_turning_share(stated[kFullHeadDim], *share));
  }
  if (const Json* text = find_value(fields, "text_config"); text && text->is_object()) {
    stated.set(kImagesSeenWhole, text->value(kImagesSeenWhole.name, Json()) == "vision");
  }
}

void write_dense_gemma4(const Settings& s, Json& fields) {
  rename_field(fields, "global_head_dim", "global_kv_channels");
  rename_field(fields, "num_global_key_value_heads", "num_global_query_groups");
  Json slides = Json::array();
  for (const int64_t type : s[kLayerTypes]) slides.push_back(type == kSlidingAttention);
  fields.update({{"window_size", {s[kWindow] - 1, 0}},
                 {"window_attn_skip_freq", slides},
                 {"sliding_window_rope_base", s[kSlidingTheta]},
                 {"full_attention_rope_base", s[kTheta]},
                 {"full_attention_rope_partial_factor", s[kTurningShare]},
                 {"use_double_wide_mlp", s[kDoubleWide] && shares_any_keys(s)},
                 {"per_layer_embed_dim", s[kLayerInputWidth]}});
  for (const char* unused : {"rotary_base", "qk_layernorm"}) fields.erase(unused);
}

void write_gemma4_fields(const Settings& s, Launch& launch) {
  write_layer_types(s, launch);
  require_rope_of_provider(s, false, launch);
  if (s[kLogitCap] == 0) launch.fields["final_logit_softcapping"] = nullptr;
  const bool towers = s.family->has(modules::clipped_vision());
  if (towers && !s[kHasVisionTower]) {
    launch.refusals.emplace_back(
        "Megatron-Bridge's gemma4 needs a vision_config, and this has none");
  }
  const auto provider = [&](std::string_view text, std::string_view multimodal) {
    launch.provider["_target_"] =
        towers ? fmt::format("megatron.bridge.models.gemma_vl.gemma4_vl_provider.{}", multimodal)
               : fmt::format("megatron.bridge.models.gemma.gemma4_provider.{}", text);
  };
  if (!has_moe_layers(s)) {
    provider("Gemma4DenseProvider", "Gemma4DenseVLProvider");
    launch.provider["scatter_embedding_sequence_parallel"] = true;
    check_fixed_epsilon(s, "of the values", 1e-6, launch);
    return write_dense_gemma4(s, launch.fields);
  }
  provider("Gemma4ModelProvider", "Gemma4VLModelProvider");
  check_fixed_epsilon(s, "after attention", 1e-5, launch);
  refuse_ignored(has_layer_inputs(s), "hidden_size_per_layer_input beside experts", launch);
  refuse_ignored(shares_any_keys(s), "num_kv_shared_layers beside experts", launch);
  launch.fields.erase("num_kv_shared_layers");
  launch.fields.update({{"interleaved_attn_pattern", interleaved_pattern(s)},
                        {"global_rotary_percent", s[kTurningShare]},
                        {"moe_router_pre_softmax", true}});
}

}  // namespace

const Module& modules::gemma3_provider() {
  return made_once([] {
    return Module{
        .name = "scaled embedding and scores",
        .settings = {{&kQueryScalar}, {&kLogitCap}, {&kUnusedScoreCap}, {&kUnusedLogitCap}},
        .respell = respell_gemma3,
        .read_fields = read_gemma3_fields,
        .write_fields = write_gemma3_fields,
    };
  });
}

const Module& modules::gemma4_provider() {
  using Row = SettingRow;
  return made_once([] {
    return Module{
        .name = "sizes by layer type, and shared keys and values",
        .settings = {{&kFullHeadDim, "global_head_dim"},
                     {&kFullKvHeads, "num_global_key_value_heads"},
                     {&kKeysAsValues, "attention_k_eq_v", "", Row::kOffIfAbsent},
                     {&kSharingLayers, "num_kv_shared_layers", "", Row::kOffIfAbsent},
                     {&kDoubleWide, "use_double_wide_mlp", "", Row::kOffIfAbsent, shares_any_keys},
                     {&kLogitCap, "final_logit_softcapping", "", Row::kOffIfAbsent},
                     {.setting = &kImagesSeenWhole, .traits = Row::kOptional}},
        .respell = respell_gemma4,
        .read_fields = read_gemma4_fields,
        .write_fields = write_gemma4_fields,
    };
  });
}

}  // namespace reloom
