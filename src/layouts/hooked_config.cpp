#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "layouts/hooked.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/attention.h"
#include "models/modules/moe.h"
#include "models/modules/mtp.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

constexpr double kOwnLimit = 7;  // A constant in TransformerLens's code.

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

void check_can_compute(const Settings& s) {
  require_known_maths(s, "HookedTransformer");
  const auto refuse = [](std::string_view what) {
    fail(
        "HookedTransformer cannot compute {}. Use TransformerBridge, through reloom.lens.load "
        "without hooked=True",
        what);
  };
  const std::array known = {&modules::decoder(), &modules::attention(), &modules::rope(),
                            &modules::mlp(), &modules::moe()};
  for (const Module* module : s.family->modules) {
    // Its layers have no place there, and no part in the logits.
    if (module == &modules::mtp()) continue;
    if (std::ranges::find(known, module) == known.end()) refuse(module->name);
  }
  if (s[kRotaryShare] != 1 || s[kWideQkNorm]) {
    refuse(fmt::format("the attention of {}", s.family->model_type));
  }
  if (has_moe_layers(s) && !s[kClamped]) {
    refuse(fmt::format("the experts of {}", s.family->model_type));
  }
  if (s[kClamped] && s[kSwiGluLimit] != kOwnLimit) {
    refuse(
        fmt::format("a 'swiglu_limit' of {}: it always clamps at {}", s[kSwiGluLimit], kOwnLimit));
  }
  if (s[kMlpBias] && has_dense_layers(s)) {
    refuse("a model with 'mlp_bias': its gated MLP has no bias before the gating");
  }
  if (s[kRopeType] == "linear" && has_sliding_layers(s)) {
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

Json hooked_config(const Model& model) {
  const Family& family = model.family("HookedTransformer");
  const Settings& s = model.settings();
  check_can_compute(s);
  const bool moe = has_moe_layers(s);
  Json config = {
      {"model_name", family.model_type},
      {"original_architecture", family.class_name},
      {"n_layers", s[kLayers]},
      {"n_ctx", s[kMaxPositions]},
      {"d_vocab", s[kVocab]},
      {"d_model", s[kHidden]},
      {"d_mlp", moe ? s[kExpertWidth] : s[kDenseWidth]},
      {"d_head", s[kHeadDim]},
      {"n_heads", s[kHeads]},
      {"n_key_value_heads", s[kKvHeads]},
      {"normalization_type", "RMS"},
      {"final_rms", true},
      {"eps", s[kNormEps]},
      {"gated_mlp", true},
      {"act_fn", "silu"},
      {"positional_embedding_type", "rotary"},
      {"rotary_dim", s[kHeadDim]},
      {"rotary_base", s[kTheta]},
      {"init_weights", false},
  };
  config.update(rope_settings(rope_of(s)));
  // Only where needed, so that a release without such a setting refuses just those models.
  if (s[kQkNorm]) config["use_qk_norm"] = true;
  if (s[kSinks]) config["use_attention_sinks"] = true;
  // Qwen's tokenizers have no such token.
  if (family.model_type.starts_with("qwen")) config["default_prepend_bos"] = false;
  if (moe) {
    config["num_experts"] = s[kExperts];
    config["experts_per_token"] = s[kExpertsPerToken];
  }
  if (has_sliding_layers(s)) {
    config["use_local_attn"] = true;
    config["window_size"] = s[kWindow];
    for (const int64_t type : s[kLayerTypes]) {
      config["attn_types"].push_back(type == kSlidingAttention ? "local" : "global");
    }
  }
  return config;
}

void check_hooked_config(const Json& config, const Model& model, std::string_view other) {
  const Json stated = settings_in_use(config);
  const Json& norm = stated.at("normalization_type");
  if (norm == "RMSPre" || norm == "LNPre" || stated.at("layer_norm_folding") != false) {
    fail(
        "the norms were folded into the weights, which cannot be undone. Save a model that was "
        "loaded without weight processing");
  }
  const Json implied = settings_in_use(hooked_config(model));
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
