#include "layouts/megatron/model_fields.h"

#include <cmath>

#include "base/json.h"
#include "layouts/megatron/facts.h"
#include "models/rope_config.h"

namespace reloom {
namespace {

void add_yarn(const Rope& rope, Json& fields) {
  fields["position_embedding_type"] = "yarn";
  fields["yarn_rotary_scaling_factor"] = rope.factor;
  fields["yarn_original_max_position_embeddings"] = rope.original_positions;
  fields["yarn_beta_fast"] = rope.beta_fast;
  fields["yarn_beta_slow"] = rope.beta_slow;
  fields["yarn_correction_range_round_to_int"] = rope.truncate;
  const auto gives_magnitude = [&](std::optional<double> mscale, std::optional<double> all_dim) {
    return same_fact(rope.magnitude(), megatron_yarn_magnitude(rope.factor, mscale, all_dim));
  };
  if (rope.mscale && rope.mscale_all_dim && gives_magnitude(rope.mscale, rope.mscale_all_dim)) {
    fields["yarn_mscale"] = *rope.mscale;
    fields["yarn_mscale_all_dim"] = *rope.mscale_all_dim;
  } else if (!gives_magnitude({}, {})) {
    // Megatron has no attention_factor, so solve for the mscale that gives it.
    fields["yarn_mscale"] = (rope.magnitude() - 1) / (0.1 * std::log(rope.factor));
    fields["yarn_mscale_all_dim"] = 0.0;
  }
}

void add_rope(const Rope& rope, Json& fields) {
  fields["position_embedding_type"] = "rope";
  fields["rotary_base"] = rope.theta;
  fields["rope_scaling"] = rope.scaling == Rope::Scaling::kLlama3;
  switch (rope.scaling) {
    case Rope::Scaling::kNone:
      break;
    case Rope::Scaling::kLinear:
      fields["seq_len_interpolation_factor"] = rope.factor;
      break;
    case Rope::Scaling::kLlama3:
      fields["rope_scaling_factor"] = rope.factor;
      break;
    case Rope::Scaling::kYarn:
      add_yarn(rope, fields);
      break;
  }
}

void add_latent(const Architecture& model, const LatentAttention& latent, Json& fields) {
  const Rope& rope = model.rope;
  const bool yarn = rope.scaling == Rope::Scaling::kYarn;
  fields.update({{"multi_latent_attention", true},
                 {"q_lora_rank", latent.query_rank == 0 ? Json() : Json(latent.query_rank)},
                 {"kv_lora_rank", latent.rank},
                 {"qk_head_dim", model.unrotated_dim},
                 {"qk_pos_emb_head_dim", model.rotary_dim()},
                 {"v_head_dim", latent.value_dim},
                 {"kv_channels", latent.value_dim},
                 {"qk_layernorm", true},
                 {"position_embedding_type", "rope"},
                 {"rotary_base", rope.theta},
                 {"apply_rope_fusion", false},
                 {"rope_type", yarn ? "yarn" : "rope"},
                 {"rotary_scaling_factor", yarn ? rope.factor : 1.0}});
  if (!yarn) return;
  fields.update({{"original_max_position_embeddings", rope.original_positions},
                 {"beta_fast", rope.beta_fast},
                 {"beta_slow", rope.beta_slow},
                 {"mscale", megatron_mscale(rope)},
                 {"mscale_all_dim", rope.mscale_all_dim.value_or(0)}});
}

void add_sigmoid_router(const Architecture& model, Json& fields) {
  fields.update({{"moe_router_score_function", "sigmoid"},
                 {"moe_router_enable_expert_bias", true},
                 {"moe_router_topk_scaling_factor", model.routed_scale},
                 {"moe_router_dtype", "fp32"}});
  if (model.shared_width > 0) fields["moe_shared_expert_intermediate_size"] = model.shared_width;
  if (model.groups_per_token < model.expert_groups) {
    fields["moe_router_num_groups"] = model.expert_groups;
    fields["moe_router_group_topk"] = model.groups_per_token;
  }
}

void add_window(const Architecture& model, Json& fields) {
  // transformers counts the token itself in the window; Megatron does not.
  fields["window_size"] = {model.window - 1, 0};
  const std::vector<int> pattern = layer_pattern(model, &LayerRole::sliding);
  bool alternates = true;
  for (size_t i = 0; i < pattern.size(); ++i) alternates &= (pattern[i] == 1) == (i % 2 == 0);
  if (alternates) {
    fields["window_attn_skip_freq"] = 2;
  } else if (!model.every_layer(&LayerRole::sliding)) {
    fields["window_attn_skip_freq"] = pattern;
  }
}

}  // namespace

Json megatron_model_fields(const Architecture& architecture, const MegatronLaunch& launch) {
  const Architecture& model = architecture;
  Json fields = {{"num_layers", model.layers.size()},
                 {"hidden_size", model.hidden},
                 {"ffn_hidden_size", model.dense_width},
                 {"num_attention_heads", model.heads},
                 {"num_query_groups", model.kv_heads},
                 {"kv_channels", model.head_dim},
                 {"vocab_size", model.vocab},
                 {"seq_length", model.max_positions},
                 {"share_embeddings_and_output_weights", model.tied_embeddings},
                 {"normalization", "RMSNorm"},
                 {"layernorm_epsilon", model.norm_eps},
                 {"gated_linear_unit", true},
                 {"add_bias_linear", model.output_bias},
                 {"add_qkv_bias", model.qkv_bias},
                 {"qk_layernorm", model.qk_norm},
                 {"hidden_dropout", 0.0},
                 {"attention_dropout", 0.0},
                 {"bf16", launch.dtype == DType::kBF16},
                 {"fp16", launch.dtype == DType::kF16}};
  if (model.latent) {
    add_latent(model, *model.latent, fields);
  } else {
    add_rope(model.rope, fields);
    if (model.unrotated_dim != 0) fields["rotary_percent"] = rotary_share(model);
  }
  if (model.sinks) fields["softmax_type"] = "learnable";
  if (model.any_layer(&LayerRole::sliding)) add_window(model, fields);
  if (model.activation == Activation::kClampedSwiGlu) {
    fields["glu_linear_offset"] = 1.0;
    fields["activation_func_clamp_value"] = model.swiglu_limit;
  }
  if (model.any_layer(&LayerRole::moe)) {
    fields["num_moe_experts"] = model.experts;
    fields["moe_ffn_hidden_size"] = model.expert_width;
    fields["moe_router_topk"] = model.experts_per_token;
    fields["moe_router_pre_softmax"] = !model.normalize_top_k;
    if (model.sigmoid_router) add_sigmoid_router(model, fields);
    // Experts add their own bias, which leaves none for the fused kernel.
    if (model.mlp_bias) fields["bias_dropout_fusion"] = false;
  }
  if (model.mtp_layers > 0) fields["mtp_num_layers"] = model.mtp_layers;
  // Any list makes Megatron look for per-layer keys, even in a dense model.
  if (launch.layer_keys == LayerKeys::kPerLayer) {
    fields["moe_layer_freq"] = layer_pattern(model, &LayerRole::moe);
  }
  return fields;
}

}  // namespace reloom
