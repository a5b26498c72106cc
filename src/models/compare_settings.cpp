#include <map>

#include "base/error.h"
#include "base/text.h"
#include "models/config.h"
#include "models/family.h"

namespace reloom {
namespace {

using Settings = std::map<std::string, std::string>;

// Seven digits hide the difference between a double and the same setting held as a float.
std::string number(double value) { return fmt::format("{:.7g}", value); }

template <typename T>
std::string text(const T& value) {
  return fmt::format("{}", value);
}

std::string layers_where(const Architecture& model, size_t count, bool LayerRole::*trait,
                         bool wanted) {
  std::vector<std::string> numbers;
  for (size_t layer = 0; layer < count; ++layer) {
    if (model.layers[layer].*trait == wanted) numbers.push_back(text(layer));
  }
  return "[" + join(numbers, ", ") + "]";
}

void add_rope(const Rope& rope, Settings& settings) {
  settings["rope_theta"] = fmt::format("{:.9g}", static_cast<float>(rope.theta));
  const auto add = [&](const std::string& key, std::string value) {
    settings["rope_scaling." + key] = std::move(value);
  };
  add("rope_type", "default");
  if (rope.scaling == Rope::Scaling::kNone) return;
  add("rope_type", "linear");
  add("factor", number(rope.factor));
  if (rope.scaling == Rope::Scaling::kLinear) return;
  add("original_max_position_embeddings", text(rope.original_positions));
  if (rope.scaling == Rope::Scaling::kYarn) {
    add("rope_type", "yarn");
    add("beta_fast", number(rope.beta_fast));
    add("beta_slow", number(rope.beta_slow));
    add("truncate", text(rope.truncate));
    add("attention_factor", number(rope.magnitude()));
  } else {
    add("rope_type", "llama3");
    add("low_freq_factor", number(rope.low_freq_factor));
    add("high_freq_factor", number(rope.high_freq_factor));
  }
}

void add_attention(const Architecture& model, Settings& settings) {
  settings["latent attention"] = text(model.latent.has_value());
  if (!model.latent) {
    settings["head_dim"] = text(model.head_dim);
    settings["partial_rotary_factor"] =
        number(static_cast<double>(model.rotary_dim()) / static_cast<double>(model.head_dim));
    return;
  }
  settings["q_lora_rank"] = model.latent->query_rank == 0 ? "null" : text(model.latent->query_rank);
  settings["kv_lora_rank"] = text(model.latent->rank);
  settings["v_head_dim"] = text(model.latent->value_dim);
  settings["qk_nope_head_dim"] = text(model.unrotated_dim);
  settings["qk_rope_head_dim"] = text(model.rotary_dim());
  settings["rope_interleave"] = text(model.interleaved_rotary);
  if (model.rope.scaling == Rope::Scaling::kYarn && model.rope.factor > 1) {
    settings["rope_scaling.mscale_all_dim"] = number(model.rope.mscale_all_dim.value_or(0));
  }
}

void add_experts(const Architecture& model, Settings& settings) {
  settings["num_experts"] = text(model.experts);
  settings["moe_intermediate_size"] = text(model.expert_width);
  settings["num_experts_per_tok"] = text(model.experts_per_token);
  settings["norm_topk_prob"] = text(model.normalize_top_k);
  settings["router bias"] = text(model.router_bias);
  settings["scoring_func"] = model.sigmoid_router ? "sigmoid" : "softmax";
  if (!model.sigmoid_router) return;
  settings["n_shared_experts"] = text(model.shared_width / model.expert_width);
  settings["routed_scaling_factor"] = number(model.routed_scale);
  // A choice among all groups is no limit.
  const bool limited = model.groups_per_token < model.expert_groups;
  settings["n_group"] = text(limited ? model.expert_groups : 1);
  settings["topk_group"] = text(limited ? model.groups_per_token : 1);
}

// Two model_types can name one class, as Kimi-K2's and DeepSeek-V3's do.
bool same_class(const Architecture& first, const Architecture& second) {
  return find_family(first.family).class_name == find_family(second.family).class_name;
}

// A setting that the model does not use is left out. Whatever decides that is itself listed.
Settings settings_in_use(const Architecture& model, size_t shared_layers) {
  Settings settings = {
      {"model_type", model.family},
      {"num_hidden_layers", text(model.layers.size())},
      {"vocab_size", text(model.vocab)},
      {"hidden_size", text(model.hidden)},
      {"rms_norm_eps", number(model.norm_eps)},
      {"tie_word_embeddings", text(model.tied_embeddings)},
      {"num_attention_heads", text(model.heads)},
      {"num_key_value_heads", text(model.kv_heads)},
      {"attention_bias", text(model.qkv_bias)},
      {"attention output bias", text(model.output_bias)},
      {"query and key norms", text(model.qk_norm)},
      {"attention sinks", text(model.sinks)},
      {"mlp_bias", text(model.mlp_bias)},
      {"hidden_act", model.activation == Activation::kSwiGlu ? "silu" : "clamped SwiGLU"},
      {"layer_types",
       "sliding at " + layers_where(model, shared_layers, &LayerRole::sliding, true)},
      {"mlp_only_layers", layers_where(model, shared_layers, &LayerRole::moe, false)},
  };
  add_attention(model, settings);
  add_rope(model.rope, settings);
  if (model.activation == Activation::kClampedSwiGlu) {
    settings["swiglu_limit"] = number(model.swiglu_limit);
  }
  if (model.any_layer(&LayerRole::sliding)) settings["sliding_window"] = text(model.window);
  if (!model.every_layer(&LayerRole::moe)) settings["intermediate_size"] = text(model.dense_width);
  if (model.any_layer(&LayerRole::moe)) add_experts(model, settings);
  return settings;
}

}  // namespace

std::vector<SettingDifference> compare_settings(const Architecture& first,
                                                const Architecture& second) {
  const size_t shared_layers = std::min(first.layers.size(), second.layers.size());
  const Settings others = settings_in_use(second, shared_layers);
  std::vector<SettingDifference> differences;
  for (const auto& [setting, value] : settings_in_use(first, shared_layers)) {
    const auto other = others.find(setting);
    if (other == others.end() || other->second == value) continue;
    if (setting == "model_type" && same_class(first, second)) continue;
    differences.push_back({setting, value, other->second});
  }
  return differences;
}

}  // namespace reloom
