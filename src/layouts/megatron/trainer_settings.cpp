// Turns `args` and run_config.yaml into facts. Both are first spelled as the fields of
// Megatron-Bridge's provider, which are those of TransformerConfig and GPTModel together.

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/checked.h"
#include "base/error.h"
#include "layouts/megatron/facts.h"
#include "layouts/megatron/settings.h"
#include "layouts/megatron/unsupported.h"
#include "layouts/megatron/yaml.h"
#include "models/family.h"
#include "models/rope_config.h"

namespace reloom {
namespace {

bool is_on(const Json& fields, std::string_view key) {
  return optional_value<bool>(fields, key).value_or(false);
}

template <typename T>
void copy_fact(const Json& fields, std::string_view field, Json& facts, const char* name) {
  if (const auto value = optional_value<T>(fields, field)) facts[name] = *value;
}

// Megatron takes a pattern as a list, or as a period that `rule` applies to each layer's index.
template <typename Rule>
Json read_pattern(const Json& value, std::string_view name, int64_t layers, const Rule& rule) {
  Json pattern = Json::array();
  if (value.is_array()) {
    if (std::ssize(value) != layers) {
      fail("{} lists {} layers, but num_layers is {}", name, value.size(), layers);
    }
    for (const Json& item : value) {
      const bool on = item.is_boolean() ? item.get<bool>() : json_as<int64_t>(item, name) != 0;
      pattern.push_back(on ? 1 : 0);
    }
    return pattern;
  }
  const auto period = json_as<int64_t>(value, name);
  if (period < 1) fail("{} should be positive, not {}", name, period);
  for (int64_t i = 0; i < layers; ++i) pattern.push_back(rule(i, period) ? 1 : 0);
  return pattern;
}

Json uniform_pattern(int64_t layers, int value) {
  return std::vector<int>(static_cast<size_t>(layers), value);
}

void add_sizes(const Json& fields, Json& facts) {
  copy_fact<int64_t>(fields, "hidden_size", facts, "hidden_size");
  copy_fact<int64_t>(fields, "ffn_hidden_size", facts, "intermediate_size");
  copy_fact<int64_t>(fields, "vocab_size", facts, fact::kVocab);
  copy_fact<int64_t>(fields, "padded_vocab_size", facts, fact::kPaddedVocab);
  if (const auto multiple = optional_value<int64_t>(fields, fact::kVocabMultiple); multiple > 0) {
    facts[fact::kVocabMultiple] = *multiple;
  }
  copy_fact<int64_t>(fields, "seq_length", facts, fact::kMaxPositions);
  copy_fact<double>(fields, "layernorm_epsilon", facts, "rms_norm_eps");
  copy_fact<bool>(fields, "share_embeddings_and_output_weights", facts, "tie_word_embeddings");
  if (const auto heads = optional_value<int64_t>(fields, "num_attention_heads")) {
    if (*heads < 1) fail("num_attention_heads should be positive, not {}", *heads);
    facts["num_attention_heads"] = facts["num_key_value_heads"] = *heads;
    if (const auto hidden = optional_value<int64_t>(fields, "hidden_size")) {
      facts["head_dim"] = *hidden / *heads;
    }
  }
  copy_fact<int64_t>(fields, "num_query_groups", facts, "num_key_value_heads");
  copy_fact<int64_t>(fields, "kv_channels", facts, "head_dim");
}

void add_biases(const Json& fields, Json& facts) {
  const auto bias = optional_value<bool>(fields, "add_bias_linear");
  if (!bias) return;
  facts[fact::kOutputBias] = facts["mlp_bias"] = facts[fact::kRouterBias] = *bias;
  facts[fact::kQkvBias] = *bias || is_on(fields, "add_qkv_bias");
}

void add_latent_sizes(const Json& fields, Json& facts) {
  if (!is_on(fields, "qk_layernorm")) {
    refuse_setting("qk_layernorm", false, "latent attention without its norms");
  }
  if (const auto eps = optional_value<double>(fields, "attention_latent_norm_epsilon");
      eps && !same_fact(*eps, LatentAttention::kNormEps) &&
      !same_fact(*eps, facts.value("rms_norm_eps", Json()))) {
    refuse_setting("attention_latent_norm_epsilon", *eps, "an epsilon that no config can state");
  }
  copy_fact<double>(fields, "attention_latent_norm_epsilon", facts, fact::kLatentEps);
  facts[fact::kQkNorm] = false;
  facts["rope_interleave"] = true;
  copy_fact<int64_t>(fields, "num_attention_heads", facts, "num_key_value_heads");
  if (fields.contains("q_lora_rank")) {
    facts["q_lora_rank"] = optional_value<int64_t>(fields, "q_lora_rank").value_or(0);
  }
  copy_fact<int64_t>(fields, "kv_lora_rank", facts, "kv_lora_rank");
  copy_fact<int64_t>(fields, "v_head_dim", facts, "v_head_dim");
  const auto unrotated = required_value<int64_t>(fields, "qk_head_dim");
  facts[fact::kUnrotated] = unrotated;
  facts["head_dim"] =
      checked_add(unrotated, required_value<int64_t>(fields, "qk_pos_emb_head_dim"));
}

void add_heads(const Json& fields, Json& facts) {
  const bool latent = is_on(fields, "multi_latent_attention");
  const double share = optional_value<double>(fields, "rotary_percent").value_or(1);
  facts[fact::kLatent] = latent;
  if (latent) {
    if (share != 1) refuse_setting("rotary_percent", share, "latent attention rotated in part");
    return add_latent_sizes(fields, facts);
  }
  facts[fact::kQkNorm] = is_on(fields, "qk_layernorm");
  facts[fact::kUnrotated] = share == 1 ? 0 : unrotated_dim(read_size(facts, "head_dim"), share);
}

void add_attention(const Json& fields, int64_t layers, Json& facts) {
  add_heads(fields, facts);
  facts[fact::kSinks] = optional_value<std::string>(fields, "softmax_type") == "learnable";
  if (const auto scale = optional_value<double>(fields, "softmax_scale")) {
    if (!same_fact(*scale, 1 / std::sqrt(required_value<double>(facts, "head_dim")))) {
      refuse_setting("softmax_scale", *scale, "attention scores not divided by sqrt(head_dim)");
    }
  }
  const Json* window = find_value(fields, "window_size");
  facts[fact::kSlidingLayers] = uniform_pattern(layers, window == nullptr ? 0 : 1);
  if (window == nullptr) return;
  if (!window->is_array() || window->size() != 2 || window->back() != 0) {
    refuse_setting("window_size", *window, "a window that is not [tokens before, 0]");
  }
  const auto before = json_as<int64_t>(window->front(), "window_size");
  if (before < 0) {  // Transformer Engine's spelling of no limit.
    facts[fact::kSlidingLayers] = uniform_pattern(layers, 0);
    return;
  }
  facts["sliding_window"] = checked_add(before, 1);
  if (const Json* skip = find_value(fields, "window_attn_skip_freq")) {
    facts[fact::kSlidingLayers] =
        read_pattern(*skip, "window_attn_skip_freq", layers,
                     [](int64_t layer, int64_t period) { return (layer + 1) % period != 0; });
  }
}

void add_yarn(const Json& fields, Json& facts) {
  facts[fact::kRopeType] = "yarn";
  copy_fact<int64_t>(fields, "yarn_original_max_position_embeddings", facts, fact::kRopePositions);
  copy_fact<double>(fields, "yarn_beta_fast", facts, "rope_scaling.beta_fast");
  copy_fact<double>(fields, "yarn_beta_slow", facts, "rope_scaling.beta_slow");
  copy_fact<bool>(fields, "yarn_correction_range_round_to_int", facts, "rope_scaling.truncate");
  if (const auto factor = optional_value<double>(fields, "yarn_rotary_scaling_factor")) {
    facts[fact::kRopeFactor] = *factor;
    facts[fact::kAttentionFactor] = attention_factor_fact(
        *factor, megatron_yarn_magnitude(*factor, optional_value<double>(fields, "yarn_mscale"),
                                         optional_value<double>(fields, "yarn_mscale_all_dim")));
  }
}

// Latent attention has a RoPE of its own. What Megatron-LM has no flag for may have been set in
// code, as Kimi-K2 needs, so it is a fact only if it was recorded.
void add_latent_rope(const Json& fields, Json& facts) {
  const auto factor = required_value<double>(fields, "rotary_scaling_factor");
  const double all_dim = optional_value<double>(fields, "mscale_all_dim").value_or(0);
  const std::string type = optional_value<std::string>(fields, "rope_type").value_or("yarn");
  if (type != "yarn" && type != "rope") refuse_setting("rope_type", type, "another RoPE");
  if (type == "rope" && factor > 1 && all_dim != 0) {
    refuse_setting("mscale_all_dim", all_dim, "YaRN's scale of the scores on plain RoPE");
  }
  if (type == "rope" || factor == 1) {
    facts[fact::kRopeType] = "default";
    return;
  }
  facts[fact::kRopeType] = "yarn";
  facts[fact::kRopeFactor] = factor;
  copy_fact<int64_t>(fields, "original_max_position_embeddings", facts, fact::kRopePositions);
  copy_fact<double>(fields, "beta_fast", facts, "rope_scaling.beta_fast");
  copy_fact<double>(fields, "beta_slow", facts, "rope_scaling.beta_slow");
  facts["rope_scaling.truncate"] = true;
  facts[fact::kMscale] = optional_value<double>(fields, "mscale").value_or(1);
  facts[fact::kMscaleAllDim] = all_dim;
}

void add_rope(const Json& fields, Json& facts) {
  copy_fact<double>(fields, "rotary_base", facts, "rope_theta");
  const auto type = optional_value<std::string>(fields, "position_embedding_type");
  if (!type) return;
  if (is_on(fields, "multi_latent_attention") && (*type == "rope" || *type == "none")) {
    return add_latent_rope(fields, facts);
  }
  if (is_on(fields, "multi_latent_attention")) {
    refuse_setting("position_embedding_type", *type, "a second encoding beside latent attention's");
  }
  if (*type == "yarn") {
    add_yarn(fields, facts);
    return;
  }
  if (*type != "rope") refuse_setting("position_embedding_type", *type, "positions without RoPE");
  // Attention applies YaRN's magnitude whenever the factor is there.
  if (const auto yarn = optional_value<double>(fields, "yarn_rotary_scaling_factor"); yarn > 1) {
    refuse_setting("yarn_rotary_scaling_factor", *yarn, "YaRN's magnitude on plain RoPE");
  }
  const double stretch = optional_value<double>(fields, "seq_len_interpolation_factor").value_or(1);
  // The Llama providers of Bridge 0.3 and older scale under names of their own.
  const bool own_names = find_value(fields, "old_context_len") != nullptr;
  if (!own_names && !is_on(fields, "rope_scaling")) {
    facts[fact::kRopeType] = stretch == 1 ? "default" : "linear";
    if (stretch != 1) facts[fact::kRopeFactor] = stretch;
    return;
  }
  if (stretch != 1) {
    refuse_setting("seq_len_interpolation_factor", stretch, "linear on top of Llama 3 scaling");
  }
  facts[fact::kRopeType] = "llama3";
  copy_fact<double>(fields, own_names ? "scale_factor" : "rope_scaling_factor", facts,
                    fact::kRopeFactor);
  facts[fact::kRopePositions] = optional_value<int64_t>(fields, "old_context_len").value_or(8192);
  facts["rope_scaling.low_freq_factor"] =
      optional_value<double>(fields, "low_freq_factor").value_or(1);
  facts["rope_scaling.high_freq_factor"] =
      optional_value<double>(fields, "high_freq_factor").value_or(4);
}

// A function or class is saved as its name, or as an object that holds it.
std::string target_name(const Json& value, std::string_view what) {
  const Json* target = find_value(value, "_target_");
  return json_as<std::string>(target != nullptr ? *target : value, what);
}

void add_activation(const Json& fields, Json& facts) {
  const Json* function = find_value(fields, "activation_func");
  if (function == nullptr) return;
  const std::string path = target_name(*function, "activation_func");
  const std::string name = path.substr(path.rfind('.') + 1);
  const bool clamped = name == "quick_gelu";
  if (!clamped && name != "silu" && name != "swiglu") {
    refuse_setting("activation_func", path, "neither SwiGLU nor quick GeGLU");
  }
  if (name != "swiglu" && !is_on(fields, "gated_linear_unit")) {
    refuse_setting("gated_linear_unit", false, "an MLP with no gate");
  }
  const double offset = optional_value<double>(fields, "glu_linear_offset").value_or(0);
  if (offset != (clamped ? 1 : 0)) {
    refuse_setting("glu_linear_offset", offset, "SwiGLU needs 0, and quick GeGLU 1");
  }
  const auto limit = optional_value<double>(fields, "activation_func_clamp_value");
  if (limit.has_value() != clamped) {
    refuse_setting("activation_func_clamp_value", limit ? Json(*limit) : Json(),
                   "quick GeGLU needs a clamp, and SwiGLU none");
  }
  facts[fact::kClamped] = clamped;
  if (limit) facts["swiglu_limit"] = *limit;
}

void add_sigmoid_router(const Json& fields, Json& facts) {
  if (!is_on(fields, "moe_router_enable_expert_bias")) {
    refuse_setting("moe_router_score_function", "sigmoid", "sigmoids with no correction bias");
  }
  const auto chosen = required_value<int64_t>(fields, "moe_router_topk");
  facts["norm_topk_prob"] = chosen > 1;
  facts[fact::kSharedWidth] =
      optional_value<int64_t>(fields, "moe_shared_expert_intermediate_size").value_or(0);
  const double scale = optional_value<double>(fields, "moe_router_topk_scaling_factor").value_or(0);
  facts["routed_scaling_factor"] = scale == 0 ? 1.0 : scale;
  const int64_t groups = optional_value<int64_t>(fields, "moe_router_num_groups").value_or(1);
  const int64_t kept = optional_value<int64_t>(fields, "moe_router_group_topk").value_or(0);
  const bool limited = kept > 0 && kept != groups;
  if (limited && chosen / kept != 2) {
    refuse_setting("moe_router_group_topk", kept, "groups not ranked by their two best experts");
  }
  facts["n_group"] = limited ? groups : 1;
  facts["topk_group"] = limited ? kept : 1;
}

void add_experts(const Json& fields, int64_t layers, Json& facts) {
  const int64_t experts = optional_value<int64_t>(fields, "num_moe_experts").value_or(0);
  facts[fact::kMoeLayers] = uniform_pattern(layers, experts == 0 ? 0 : 1);
  if (experts == 0) return;
  if (const Json* frequency = find_value(fields, "moe_layer_freq")) {
    facts[fact::kMoeLayers] =
        read_pattern(*frequency, "moe_layer_freq", layers,
                     [](int64_t layer, int64_t period) { return layer % period == 0; });
  }
  facts["num_experts"] = experts;
  copy_fact<int64_t>(fields, "ffn_hidden_size", facts, "moe_intermediate_size");
  copy_fact<int64_t>(fields, "moe_ffn_hidden_size", facts, "moe_intermediate_size");
  copy_fact<int64_t>(fields, "moe_router_topk", facts, "num_experts_per_tok");
  facts["norm_topk_prob"] = !is_on(fields, "moe_router_pre_softmax");
  const bool sigmoid =
      optional_value<std::string>(fields, "moe_router_score_function") == "sigmoid";
  facts[fact::kSigmoid] = sigmoid;
  if (sigmoid) add_sigmoid_router(fields, facts);
}

Json facts_of_fields(const Json& fields) {
  refuse_unsupported_settings(fields);
  Json facts = Json::object();
  add_sizes(fields, facts);
  add_biases(fields, facts);
  add_rope(fields, facts);
  add_activation(fields, facts);
  // A version of Megatron that lacks a feature's field ran without the feature. That follows only
  // if these settings describe the layers at all.
  if (const auto layers = optional_value<int64_t>(fields, "num_layers")) {
    facts[fact::kLayers] = checked_layer_count(*layers);
    add_attention(fields, *layers, facts);
    add_experts(fields, *layers, facts);
  }
  return facts;
}

void fill_from(Json& fields, const char* field, const Json* value) {
  if (value != nullptr && find_value(fields, field) == nullptr) fields[field] = *value;
}

void respell_yarn_args(const Json& args, Json& fields) {
  if (is_on(args, "enable_gpt_oss")) {  // ModelOpt's builder sets YaRN up behind the arguments.
    fields["position_embedding_type"] = "yarn";
    return;
  }
  // The parser's default of 1 means that the flag was not given, and YaRN was set up in code.
  if (optional_value<std::string>(fields, "position_embedding_type") != "yarn" ||
      optional_value<double>(args, "rotary_scaling_factor").value_or(1) == 1) {
    return;
  }
  fill_from(fields, "yarn_rotary_scaling_factor", find_value(args, "rotary_scaling_factor"));
  fill_from(fields, "yarn_mscale", find_value(args, "mscale"));
  fill_from(fields, "yarn_mscale_all_dim", find_value(args, "mscale_all_dim"));
  // What Megatron-LM takes for a flag that it has and was not given.
  const Json defaults = {{"yarn_original_max_position_embeddings", 4096},
                         {"yarn_beta_fast", 32},
                         {"yarn_beta_slow", 1},
                         {"yarn_correction_range_round_to_int", true}};
  for (const auto& [key, value] : defaults.items()) {
    if (args.contains(key)) fill_from(fields, key.c_str(), &value);
  }
}

Json fields_of_args(const Json& args) {
  if (!args.is_object()) fail("args should be a namespace, not {}", json_brief(args));
  constexpr std::array<std::pair<const char*, const char*>, 5> kRenamed{
      {{"num_experts", "num_moe_experts"},
       {"encoder_num_layers", "num_layers"},
       {"norm_epsilon", "layernorm_epsilon"},
       {"use_rope_scaling", "rope_scaling"},
       {"rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"}}};
  Json fields = args;
  for (const auto& [arg, field] : kRenamed) fill_from(fields, field, find_value(args, arg));
  if (const Json* positions = find_value(args, "max_position_embeddings")) {
    fields["seq_length"] = *positions;
  }
  if (const auto untied = optional_value<bool>(args, "untie_embeddings_and_output_weights")) {
    fields["share_embeddings_and_output_weights"] = !*untied;
  }
  if (optional_value<bool>(args, "group_query_attention") == false) {
    fields.erase("num_query_groups");  // It holds the parser's default of 1.
  }
  if (is_on(args, "use_rotary_position_embeddings")) fields["position_embedding_type"] = "rope";
  if (const auto swiglu = optional_value<bool>(args, "swiglu")) {
    const char* other = is_on(args, "quick_geglu") ? "quick_gelu" : "gelu";
    fields["activation_func"] = *swiglu ? "silu" : other;
    fields["gated_linear_unit"] = true;
  }
  respell_yarn_args(args, fields);
  return fields;
}

// Other classes and specs have maths of their own, which no field need show.
void refuse_foreign_code(const Json& fields, const char* field) {
  constexpr std::array kKnown{
      "megatron.bridge.models.gpt_provider.",
      "megatron.bridge.models.gpt.",
      "megatron.bridge.models.mla_provider.",
      "megatron.bridge.models.deepseek.deepseek_provider.",
      "megatron.bridge.models.glm.glm45_provider.",
      "megatron.bridge.models.kimi.kimi_provider.",
      "megatron.bridge.models.gpt_oss.",
      "megatron.bridge.models.llama.llama_provider.",
      "megatron.bridge.models.qwen.qwen_provider.",
      "megatron.core.models.gpt.gpt_layer_specs.",
      "megatron.core.transformer.spec_utils.ModuleSpec",
      "megatron.core.transformer.transformer_block.TransformerBlockSubmodules",
      "megatron.training.models.gpt.",
      "reloom.megatron."};
  const Json* value = find_value(fields, field);
  if (value == nullptr) return;
  const std::string name = target_name(*value, field);
  if (std::ranges::none_of(kKnown, [&](const char* known) { return name.starts_with(known); })) {
    refuse_setting(field, name, "code that Reloom does not know");
  }
}

int64_t padded_vocab(const Json& fields) {
  const auto size = [&](const char* field, int64_t otherwise) {
    const int64_t value = optional_value<int64_t>(fields, field).value_or(otherwise);
    if (value < 1) fail("{} should be positive, not {}", field, value);
    return value;
  };
  const int64_t multiple =
      checked_mul(size("make_vocab_size_divisible_by", 128), size("tensor_model_parallel_size", 1));
  return checked_mul(ceil_div(size("vocab_size", 0), multiple), multiple);
}

Json fields_of_run_config(const Json& run) {
  const Json* model = find_value(run, "model");
  if (model == nullptr || !model->is_object()) fail("there is no `model:` section");
  // A builder's config, unlike a provider, keeps TransformerConfig's fields apart.
  const Json* transformer = find_value(*model, "transformer");
  Json fields = transformer != nullptr && transformer->is_object() ? *transformer : Json::object();
  fields.erase("_target_");
  fields.update(*model);
  fill_from(fields, "peft", find_value(run, "peft"));
  refuse_foreign_code(fields, "_target_");
  refuse_foreign_code(fields, "transformer_layer_spec");

  const std::string writer = optional_value<std::string>(run, "_target_").value_or("");
  if (writer.starts_with("megatron.bridge.")) {
    fields.erase("moe_mlp_glu_interleave_size");  // Bridge saves all gate rows first regardless.
  }
  if (is_on(fields, "should_pad_vocab")) {
    if (find_value(fields, "vocab_size") != nullptr)
      fields["padded_vocab_size"] = padded_vocab(fields);
  } else if (writer.starts_with("megatron.training.")) {
    // Megatron-LM records the padded size here.
    fill_from(fields, "padded_vocab_size", find_value(fields, "vocab_size"));
    fields.erase("vocab_size");
    if (const Json* tokenizer = find_value(run, "tokenizer")) {
      fill_from(fields, "vocab_size", find_value(*tokenizer, "vocab_size"));
    }
  }
  return fields;
}

}  // namespace

StatedSettings settings_from_fields(const Json& fields, std::string origin) {
  Json facts = in_context(origin, [&] { return facts_of_fields(fields); });
  return {std::move(origin), std::move(facts)};
}

StatedSettings settings_from_args(const Json& args, std::string origin) {
  Json facts = in_context(origin, [&] { return facts_of_fields(fields_of_args(args)); });
  return {std::move(origin), std::move(facts)};
}

StatedSettings settings_from_run_config(std::string_view yaml, std::string origin) {
  Json facts =
      in_context(origin, [&] { return facts_of_fields(fields_of_run_config(parse_yaml(yaml))); });
  return {std::move(origin), std::move(facts)};
}

}  // namespace reloom
