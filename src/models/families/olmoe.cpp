#include "models/families/rows.h"

namespace reloom::family {
namespace {

// Bridge's own spec makes the norm of k as wide as that of q.
void finish_olmoe(const Json& /*config*/, Json& model) {
  if (model["num_query_groups"] == model["num_attention_heads"]) return;
  model["transformer_layer_spec"] = reference_to(kWideNormSpec);
}

}  // namespace

Family olmoe() {
  return {
      .model_type = "olmoe",
      .class_name = "OlmoeForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe()},
      .defaults = R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
                      "num_experts_per_tok": 8})",
      .config = {llama_keys(), attention_bias(), fixed(kQkNorm, true), fixed(kWideQkNorm, true),
                 only("clip_qkv", "null"), only("sliding_window", "null"),
                 experts_everywhere("num_experts num_local_experts"), key(kNormalizeTopK)},
      .hf = usual_names(),
      .experts = usual_experts(),
      .megatron =
          {.places = wide_norm_places(),
           .code =
               "megatron.bridge.models.olmoe.olmoe_provider. megatron.bridge.models.minimax_m2.",
           .provider = R"({
                     "transformer_layer_spec": {"_call_": false,
                       "_target_": "megatron.bridge.models.olmoe.olmoe_provider.olmoe_layer_spec"},
                     "autocast_dtype": {"_target_": "torch.bfloat16", "_call_": false},
                     "persist_layer_norm": true, "moe_router_dtype": "fp32",
                     "moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.01})",
           .provider_keys = {{"moe_aux_loss_coeff", "router_aux_loss_coef"}},
           .finish_run_config = finish_olmoe,
           .note =
               "Megatron-Bridge's olmoe_layer_spec needs a tensor parallel size of 1; for more, "
               "set transformer_layer_spec to its minimax_m2_layer_spec, which has the same norms"},
      .presets = {{"olmoe-1b-7b", "{}", R"({
                     "num_hidden_layers": 16, "vocab_size": 50304, "hidden_size": 2048,
                     "intermediate_size": 1024, "num_attention_heads": 16, "num_experts": 64})"},
                  {"tiny-olmoe", kTiny, R"({"num_key_value_heads": 8, "head_dim": 8,
                                            "num_experts": 12, "num_experts_per_tok": 3})"}},
  };
}

}  // namespace reloom::family
