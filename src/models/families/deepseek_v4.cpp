#include "models/families/deepseek_v4.h"

#include "models/families/deepseek.h"
#include "models/families/rows.h"
#include "models/modules/compressed_attention.h"
#include "models/modules/hash_router.h"
#include "models/modules/hyper_connections.h"

namespace reloom::family {
namespace {

// It has no dense layers, and so no key for their width.
ConfigRow expert_decoder_keys() {
  const ConfigRow usual = decoder_keys();
  return {[usual](Json config, Settings& s) {
            config[kDenseWidth.name] = 1;
            usual.read(config, s);
          },
          usual.write};
}

}  // namespace

Family deepseek_v4() {
  return {
      .model_type = "deepseek_v4",
      .class_name = "DeepseekV4ForCausalLM",
      .modules = {&modules::decoder(), &modules::compressed_attention(),
                  &modules::attention_streams(), &modules::rope(), &modules::mlp(), &modules::moe(),
                  &modules::hash_router(), &modules::mlp_streams(), &modules::hyper_connections(),
                  &modules::mtp()},
      .defaults = R"({
        "max_position_embeddings": 1048576, "rms_norm_eps": 1e-6, "head_dim": 512,
        "rope_theta": 10000, "compress_rope_theta": 160000, "sliding_window": 128, "o_groups": 8,
        "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
        "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "num_hash_layers": 3,
        "num_experts_per_tok": 6, "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5,
        "swiglu_limit": 10})",
      .config = {expert_decoder_keys(), compressed_attention_keys(), hashed_expert_keys(),
                 fixed(kHyperConnected, true), key(kStreams), key(kSinkhornRounds),
                 key(kStreamEps)},
      .beyond = beyond_deepseek_v4,
      .hf = deepseek_v4_names(),
      .experts = deepseek_v4_experts(),
      // transformers adds the second root when it saves a model that it did not load from a
      // release.
      .stems = {{{.layers = "layers.", .root = " model."}, {.layers = "mtp."}}},
      .megatron =
          {.lacking_slime = "none of its scripts builds this family",
           .hybrid = FamilyInMegatron::Hybrid::kDoubled,
           .stems = {{{.layers = "decoder.layers.", .wrapped = "inner_layer."},
                      {.layers = "mtp.layers.", .wrapped = "inner_layer."}}},
           .code = "megatron.bridge.models.deepseek.deepseek_v4_ megatron.training.models.hybrid.",
           .provider = R"({
                     "moe_router_load_balancing_type": "noaux_tc", "moe_shared_expert_overlap": true,
                     "attention_softmax_in_fp32": false, "masked_softmax_fusion": true,
                     "persist_layer_norm": true, "cross_entropy_fusion_impl": "te"})"},
      .presets = {{"deepseek-v4-flash", "{}", R"({
                     "num_hidden_layers": 43, "vocab_size": 129280, "hidden_size": 4096,
                     "moe_intermediate_size": 2048, "n_routed_experts": 256,
                     "num_attention_heads": 64, "q_lora_rank": 1024, "qk_rope_head_dim": 64,
                     "num_nextn_predict_layers": 1,
                     "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
                       128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
                       4, 128, 4, 128, 4, 128, 4, 128, 4, 0],
                     "rope_scaling": {"type": "yarn", "factor": 16,
                       "original_max_position_embeddings": 65536}})"},
                  {"tiny-deepseek-v4", "{}", R"({
                     "num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64,
                     "moe_intermediate_size": 48, "n_routed_experts": 12, "num_experts_per_tok": 3,
                     "num_attention_heads": 8, "head_dim": 24, "qk_rope_head_dim": 8,
                     "q_lora_rank": 40, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 8,
                     "index_n_heads": 24, "index_head_dim": 16, "index_topk": 3,
                     "num_hash_layers": 1, "num_nextn_predict_layers": 1,
                     "compress_ratios": [0, 4, 128, 4, 0], "max_position_embeddings": 16384,
                     "rope_scaling": {"type": "yarn", "factor": 4,
                       "original_max_position_embeddings": 4096}})"}},
  };
}

}  // namespace reloom::family
