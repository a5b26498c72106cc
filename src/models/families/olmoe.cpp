#include "models/families/rows.h"

namespace reloom::family {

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
      .megatron = {.code = "megatron.bridge.models.olmoe.olmoe_provider.",
                   .provider = R"({
                     "transformer_layer_spec": {"_call_": false,
                       "_target_": "megatron.bridge.models.olmoe.olmoe_provider.olmoe_layer_spec"},
                     "autocast_dtype": {"_target_": "torch.bfloat16", "_call_": false},
                     "persist_layer_norm": true, "moe_router_dtype": "fp32",
                     "moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.01})",
                   .provider_keys = {{"moe_aux_loss_coeff", "router_aux_loss_coef"}},
                   .note = "Megatron-Bridge's attention for OLMoE needs a tensor parallel size of "
                           "1, and as many KV heads as heads"},
      .presets = {{"olmoe-1b-7b", "{}", R"({
                     "num_hidden_layers": 16, "vocab_size": 50304, "hidden_size": 2048,
                     "intermediate_size": 1024, "num_attention_heads": 16, "num_experts": 64})"},
                  {"tiny-olmoe", kTiny, R"({"num_key_value_heads": 8, "head_dim": 8,
                                            "num_experts": 12, "num_experts_per_tok": 3})"}},
  };
}

}  // namespace reloom::family
