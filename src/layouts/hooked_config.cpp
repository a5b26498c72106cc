#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "layouts/hooked.h"
#include "models/family.h"

namespace reloom {
namespace {

constexpr double kSwiGluLimit = 7;  // A constant in TransformerLens's code.

// The settings that change the logits, with HookedTransformerConfig's defaults.
constexpr std::string_view kDefaults = R"({
  "original_architecture": null, "d_model": null, "d_head": null, "n_layers": null, "n_heads": -1,
  "n_key_value_heads": null, "d_mlp": null, "d_vocab": -1, "d_vocab_out": -1, "eps": 1e-5,
  "normalization_type": "LN", "layer_norm_folding": false, "act_fn": "relu", "gated_mlp": false,
  "attn_only": false, "parallel_attn_mlp": false, "post_embedding_ln": false,
  "use_normalization_before_and_after": false, "num_experts": null, "experts_per_token": null,
  "attention_dir": "causal", "use_attn_scale": true, "attn_scale": -1, "clip_qkv": null,
  "scale_attn_by_inverse_layer_idx": false, "use_qk_norm": false, "use_attention_sinks": false,
  "use_logn_attn": false, "attn_scores_soft_cap": -1, "output_logits_soft_cap": -1,
  "positional_embedding_type": "standard", "rotary_dim": null, "rotary_base": 10000,
  "rotary_base_local": null, "rotary_scaling_factor": 1, "rotary_adjacent_pairs": false,
  "use_dynamic_ntk_rope": false, "load_in_4bit": false,
  "use_local_attn": false, "use_yarn_rope": false, "use_NTK_by_parts_rope": false})";

// Those that count only while a switch is on.
constexpr std::string_view kSwitchedDefaults = R"({
  "use_local_attn": {"window_size": null, "attn_types": null},
  "use_yarn_rope": {
    "yarn_factor": 1, "yarn_attention_factor": 1, "yarn_beta_fast": 32, "yarn_beta_slow": 1,
    "yarn_original_max_position_embeddings": 4096, "yarn_truncate": true,
    "yarn_global_attn_only": false},
  "use_NTK_by_parts_rope": {
    "NTK_by_parts_factor": 8, "NTK_by_parts_low_freq_factor": 1,
    "NTK_by_parts_high_freq_factor": 4, "NTK_original_ctx_len": 8192}})";

// Those that change nothing for a model that agrees on the rest.
constexpr std::string_view kInert = R"([
  "model_name", "n_ctx", "n_params", "device", "n_devices", "dtype", "seed", "init_weights",
  "init_mode", "initializer_range", "from_checkpoint", "checkpoint_index", "checkpoint_label_type",
  "checkpoint_value", "tokenizer_name", "tokenizer_prepends_bos", "default_prepend_bos",
  "trust_remote_code", "use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in",
  "use_hook_tokens", "ungroup_grouped_query_attention", "final_rms", "uses_rms_norm",
  "train_seq_length", "norm_topk_prob", "tie_word_embeddings", "quantization_method",
  "decoder_start_token_id", "relative_attention_max_distance", "relative_attention_num_buckets"])";

void check_can_compute(const Architecture& model) {
  const auto refuse = [](const std::string& what) {
    fail(
        "HookedTransformer cannot compute {}. Use TransformerBridge, through reloom.lens.load "
        "without hooked=True",
        what);
  };
  if (model.latent) refuse("latent attention");
  if (model.unrotated_dim != 0) refuse(fmt::format("the attention of {}", model.family));
  const bool clamped = model.activation == Activation::kClampedSwiGlu;
  if (model.any_layer(&LayerRole::moe) && !clamped) {
    refuse(fmt::format("the experts of {}", model.family));
  }
  if (clamped && model.swiglu_limit != kSwiGluLimit) {
    refuse(fmt::format("a 'swiglu_limit' of {}: it always clamps at {}", model.swiglu_limit,
                       kSwiGluLimit));
  }
  if (model.mlp_bias && !model.every_layer(&LayerRole::moe)) {
    refuse("a model with 'mlp_bias': its gated MLP has no bias before the gating");
  }
  if (model.rope.scaling == Rope::Scaling::kLinear && model.any_layer(&LayerRole::sliding)) {
    refuse("linear RoPE scaling in layers with a sliding window");
  }
}

Json rope_settings(const Rope& rope) {
  switch (rope.scaling) {
    case Rope::Scaling::kNone:
      break;
    case Rope::Scaling::kLinear:
      return {{"rotary_scaling_factor", rope.factor}};
    case Rope::Scaling::kYarn:
      return {{"use_yarn_rope", true},
              {"yarn_factor", rope.factor},
              {"yarn_attention_factor", rope.magnitude()},
              {"yarn_beta_fast", rope.beta_fast},
              {"yarn_beta_slow", rope.beta_slow},
              {"yarn_original_max_position_embeddings", rope.original_positions},
              {"yarn_truncate", rope.truncate}};
    case Rope::Scaling::kLlama3:
      return {{"use_NTK_by_parts_rope", true},
              {"NTK_by_parts_factor", rope.factor},
              {"NTK_by_parts_low_freq_factor", rope.low_freq_factor},
              {"NTK_by_parts_high_freq_factor", rope.high_freq_factor},
              {"NTK_original_ctx_len", rope.original_positions}};
  }
  return Json::object();
}

// Fills in what HookedTransformerConfig derives from other settings.
void derive(Json& settings) {
  const auto unless_set = [&](const char* key, const Json& value) {
    if (settings[key].is_null() || settings[key] == -1) settings[key] = value;
  };
  const int64_t head_dim = read_size(settings, "d_head");
  unless_set("n_heads", read_size(settings, "d_model") / head_dim);
  unless_set("n_key_value_heads", Json(settings["n_heads"]));
  unless_set("d_vocab_out", Json(settings["d_vocab"]));
  unless_set("rotary_dim", head_dim);
  unless_set("attn_scale", std::sqrt(static_cast<double>(head_dim)));
}

// Every setting that decides the logits, whether `config` states it or not.
Json settings_in_use(Json config) {
  for (const Json& key : parse_json(kInert)) config.erase(key.get<std::string>());
  if (const Json* types = find_value(config, "attn_types");
      types != nullptr && *types == Json(std::vector<std::string>(types->size(), "global"))) {
    config["use_local_attn"] = false;
  }
  Json settings = parse_json(kDefaults);
  const Json switched = parse_json(kSwitchedDefaults);
  for (const auto& group : switched.items()) {
    if (optional_value<bool>(config, group.key()).value_or(false)) {
      settings.update(group.value());
    } else {
      for (const auto& item : group.value().items()) config.erase(item.key());
    }
  }
  for (const auto& item : config.items()) {
    if (!settings.contains(item.key())) {
      fail("'{}' is not a setting of HookedTransformer's config", item.key());
    }
  }
  settings.update(config);
  derive(settings);
  return settings;
}

bool same_setting(const Json& a, const Json& b) {
  if (!a.is_number() || !b.is_number() || (a.is_number_integer() && b.is_number_integer())) {
    return a == b;
  }
  // One side may have been held as a float.
  return std::abs(a.get<double>() - b.get<double>()) <= 1e-7 * std::abs(b.get<double>());
}

}  // namespace

bool is_hooked_config(const Json& config) {
  return !config.contains("model_type") && config.contains("d_model") && config.contains("d_head");
}

Json hooked_config(const Architecture& architecture) {
  check_can_compute(architecture);
  const bool moe = architecture.any_layer(&LayerRole::moe);
  Json config = {
      {"model_name", architecture.family},
      {"original_architecture", find_family(architecture.family).class_name},
      {"n_layers", architecture.layers.size()},
      {"n_ctx", architecture.max_positions},
      {"d_vocab", architecture.vocab},
      {"d_model", architecture.hidden},
      {"d_mlp", moe ? architecture.expert_width : architecture.dense_width},
      {"d_head", architecture.head_dim},
      {"n_heads", architecture.heads},
      {"n_key_value_heads", architecture.kv_heads},
      {"normalization_type", "RMS"},
      {"final_rms", true},
      {"eps", architecture.norm_eps},
      {"gated_mlp", true},
      {"act_fn", "silu"},
      {"positional_embedding_type", "rotary"},
      {"rotary_dim", architecture.head_dim},
      {"rotary_base", architecture.rope.theta},
      {"init_weights", false},
  };
  config.update(rope_settings(architecture.rope));
  // Only where needed, so that a release without such a setting refuses just those models.
  if (architecture.qk_norm) config["use_qk_norm"] = true;
  if (architecture.sinks) config["use_attention_sinks"] = true;
  // Qwen's tokenizers have no such token.
  if (architecture.family.starts_with("qwen")) config["default_prepend_bos"] = false;
  if (moe) {
    config["num_experts"] = architecture.experts;
    config["experts_per_token"] = architecture.experts_per_token;
  }
  if (architecture.any_layer(&LayerRole::sliding)) {
    config["use_local_attn"] = true;
    config["window_size"] = architecture.window;
    for (const LayerRole& layer : architecture.layers) {
      config["attn_types"].push_back(layer.sliding ? "local" : "global");
    }
  }
  return config;
}

void check_hooked_config(const Json& config, const Architecture& architecture,
                         std::string_view other) {
  const Json stated = settings_in_use(config);
  const Json& norm = stated.at("normalization_type");
  if (norm == "RMSPre" || norm == "LNPre" || stated.at("layer_norm_folding") != false) {
    fail(
        "the norms were folded into the weights, which cannot be undone. Save a model that was "
        "loaded without weight processing");
  }
  const Json implied = settings_in_use(hooked_config(architecture));
  // A switch that differs is in both, whatever depends on it.
  for (const auto& item : implied.items()) {
    const auto found = stated.find(item.key());
    if (found != stated.end() && !same_setting(*found, item.value())) {
      fail("'{}' is {}, but {} implies {}. Correct the one that is wrong", item.key(),
           json_brief(*found), other, json_brief(item.value()));
    }
  }
}

}  // namespace reloom
