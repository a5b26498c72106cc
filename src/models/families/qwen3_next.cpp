#include "models/bridge_builder.h"
#include "models/families/qwen_rows.h"
#include "models/modules/delta_net.h"

namespace reloom::family {
namespace {

void build_qwen3_next(const Json& /*config*/, Json& model) {
  model.erase("transformer_layer_spec");  // The builder chooses it.
  model["masked_softmax_fusion"] = true;
  model.emplace("rope_scaling_factor", 1.0);
  split_for_builder({"megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig",
                     "megatron.bridge.models.gpt.gpt_builder.GPTModelBuilder"},
                    model);
}

}  // namespace

Family qwen3_next() {
  return {
      .model_type = "qwen3_next",
      .class_name = "Qwen3NextForCausalLM",
      .modules = delta_net_modules(true),
      .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
                      "rms_norm_eps": 1e-6, "decoder_sparse_step": 1, "num_experts_per_tok": 10,
                      "norm_topk_prob": true, "intermediate_size": 5632})",
      .config = {decoder_keys(), head_keys(), rope_keys(0.25), silu(), delta_net_keys(),
                 qwen_expert_keys(), key(kNormalizeTopK), qwen_shared_keys()},
      .beyond = beyond_qwen,
      .hf = qwen_names({kGatedQueries,
                        {.names = "linear_attn.in_proj_qkvz.*",
                         .parts = "delta.q delta.k delta.v delta.z",
                         .groups = &kDeltaKeyHeads},
                        {.names = "linear_attn.in_proj_ba.*",
                         .parts = "delta.beta delta.alpha",
                         .groups = &kDeltaKeyHeads}}),
      .experts = usual_experts(),
      .stems = qwen_stems(false),
      .mtp_keys = "num_nextn_predict_layers mtp_num_hidden_layers",
      .megatron = {.lacking_slime = kNoDeltaNetInSlime,
                   .code = "megatron.bridge.models.qwen.qwen_provider.Qwen3Next "
                           "megatron.bridge.models.gpt.model_config.",
                   .provider = kDeltaNetMoeProvider,
                   .finish_run_config = build_qwen3_next},
      .presets = {{"qwen3-next-80b-a3b", "{}", R"({
                     "num_hidden_layers": 48, "vocab_size": 151936, "hidden_size": 2048,
                     "intermediate_size": 5120, "num_attention_heads": 16, "num_experts": 512,
                     "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                     "rope_theta": 1e7, "max_position_embeddings": 262144,
                     "num_nextn_predict_layers": 1})"},
                  {"tiny-qwen3-next", kTinyDeltaNet, R"({
                     "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
                     "shared_expert_intermediate_size": 40, "num_nextn_predict_layers": 1})"}},
  };
}

}  // namespace reloom::family
