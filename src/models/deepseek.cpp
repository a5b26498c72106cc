// DeepSeek-V3, and the families that took over its experts: Kimi-K2 and GLM-4.5.

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "models/family.h"
#include "models/rope_config.h"

namespace reloom {
namespace {

bool is_on(const Json& config, std::string_view key) {
  return optional_value<bool>(config, key).value_or(false);
}

// The releases' own code reads these. transformers ignores them, and computes with this value.
void require(const Json& config, std::string_view key, const Json& supported) {
  const Json* value = find_value(config, key);
  if (value != nullptr && *value != supported) {
    fail("'{}' is {}; only {} is supported", key, json_brief(*value), json_brief(supported));
  }
}

void read_groups(const Json& config, Architecture& model) {
  model.expert_groups = read_size(config, "n_group");
  model.groups_per_token = read_size(config, "topk_group");
  const std::int64_t size = model.experts / model.expert_groups;
  if (model.experts % model.expert_groups != 0 || size < 2) {
    fail("{} experts do not make 'n_group' ({}) equal groups of two or more", model.experts,
         model.expert_groups);
  }
  if (model.groups_per_token > model.expert_groups) {
    fail("'topk_group' is {}, but 'n_group' is {}", model.groups_per_token, model.expert_groups);
  }
  if (model.experts_per_token > model.groups_per_token * size) {
    fail("'num_experts_per_tok' is {}, but 'topk_group' leaves {} experts to choose from",
         model.experts_per_token, model.groups_per_token * size);
  }
}

void read_experts(const Json& config, Architecture& model) {
  require_silu(config);
  require(config, "scoring_func", "sigmoid");
  require(config, "topk_method", "noaux_tc");
  require(config, "moe_layer_freq", 1);
  const std::int64_t dense = read_count(config, "first_k_dense_replace");
  for (std::int64_t layer = 0; LayerRole & role : model.layers) role.moe = layer++ >= dense;
  model.experts = read_size(config, "n_routed_experts");
  require(config, "num_local_experts", model.experts);
  model.expert_width = read_size(config, "moe_intermediate_size");
  model.shared_width = read_count(config, "n_shared_experts") * model.expert_width;
  model.experts_per_token = read_size(config, "num_experts_per_tok");
  model.normalize_top_k = is_on(config, "norm_topk_prob");
  model.sigmoid_router = true;
  model.routed_scale = required_value<double>(config, "routed_scaling_factor");
  if (model.routed_scale <= 0) {
    fail("'routed_scaling_factor' is {}, not above 0", model.routed_scale);
  }
  read_groups(config, model);
}

void write_experts(const Architecture& model, Json& config) {
  config["first_k_dense_replace"] =
      std::ranges::find_if(model.layers, &LayerRole::moe) - model.layers.begin();
  config["n_routed_experts"] = model.experts;
  config.erase("num_local_experts");
  config["moe_intermediate_size"] = model.expert_width;
  config["n_shared_experts"] = model.shared_width / std::max<std::int64_t>(model.expert_width, 1);
  config["num_experts_per_tok"] = model.experts_per_token;
  config["norm_topk_prob"] = model.normalize_top_k;
  config["routed_scaling_factor"] = model.routed_scale;
  config["n_group"] = model.expert_groups;
  config["topk_group"] = model.groups_per_token;
}

void read_deepseek(const Json& config, Architecture& model) {
  read_experts(config, model);
  require(config, "num_key_value_heads", model.heads);
  if (!config.contains("q_lora_rank")) fail("'q_lora_rank' is missing; null means none");
  const bool low_rank_queries = find_value(config, "q_lora_rank") != nullptr;
  model.latent = {.query_rank = low_rank_queries ? read_size(config, "q_lora_rank") : 0,
                  .rank = read_size(config, "kv_lora_rank"),
                  .value_dim = read_size(config, "v_head_dim")};
  model.unrotated_dim = read_size(config, "qk_nope_head_dim");
  model.head_dim = model.unrotated_dim + read_size(config, "qk_rope_head_dim");
  model.interleaved_rotary = is_on(config, "rope_interleave");
  model.qkv_bias = model.output_bias = is_on(config, "attention_bias");
  if (model.rope.scaling != Rope::Scaling::kNone && model.rope.scaling != Rope::Scaling::kYarn) {
    fail("latent attention supports the 'rope_type's default and yarn only");
  }
}

void write_deepseek(const Architecture& model, Json& config) {
  if (!model.latent) fail("it needs latent attention");
  write_experts(model, config);
  config["q_lora_rank"] = model.latent->query_rank == 0 ? Json() : Json(model.latent->query_rank);
  config["kv_lora_rank"] = model.latent->rank;
  config["v_head_dim"] = model.latent->value_dim;
  config["qk_nope_head_dim"] = model.unrotated_dim;
  config["qk_rope_head_dim"] = model.rotary_dim();
  // transformers derives both, and takes the first for the rotated part alone.
  config.erase("head_dim");
  config.erase("qk_head_dim");
  config["rope_interleave"] = model.interleaved_rotary;
  config["attention_bias"] = model.qkv_bias;
  // The releases' own code, and engines, look for these.
  if (model.rope.scaling == Rope::Scaling::kYarn) config["rope_scaling"]["type"] = "yarn";
  config["scoring_func"] = "sigmoid";
  config["topk_method"] = "noaux_tc";
}

void read_glm(const Json& config, Architecture& model) {
  read_experts(config, model);
  model.qkv_bias = is_on(config, "attention_bias");
  model.qk_norm = is_on(config, "use_qk_norm");
  // transformers fills in its default only where the key is absent. A null rotates the whole head.
  const double unstated = config.contains("partial_rotary_factor") ? 1 : 0.5;
  model.unrotated_dim = unrotated_dim(model.head_dim, read_rotary_share(config).value_or(unstated));
}

void write_glm(const Architecture& model, Json& config) {
  write_experts(model, config);
  config["attention_bias"] = model.qkv_bias;
  config["use_qk_norm"] = model.qk_norm;
  config["partial_rotary_factor"] = rotary_share(model);
}

constexpr std::array kForms = {ExpertForm::kPerExpert, ExpertForm::kFused};

constexpr Family deepseek_named(std::string_view model_type) noexcept {
  return {
      .model_type = model_type,
      .class_name = "DeepseekV3ForCausalLM",
      .defaults = R"({
        "max_position_embeddings": 4096, "first_k_dense_replace": 3, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
        "n_group": 8, "topk_group": 4, "rope_interleave": true})",
      .read = read_deepseek,
      .write = write_deepseek,
      .router_name = "gate",
      .expert_forms = kForms,
      .mtp = true,
  };
}

}  // namespace

const Family kDeepSeekV3 = deepseek_named("deepseek_v3");
const Family kKimiK2 = deepseek_named("kimi_k2");

const Family kGlm4Moe = {
    .model_type = "glm4_moe",
    .class_name = "Glm4MoeForCausalLM",
    .defaults = R"({
      "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "first_k_dense_replace": 1, "n_shared_experts": 1, "num_experts_per_tok": 8,
      "norm_topk_prob": true, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1})",
    .read = read_glm,
    .write = write_glm,
    .router_name = "gate",
    .expert_forms = kForms,
    .partial_rotary = true,
    .mtp = true,
};

}  // namespace reloom
