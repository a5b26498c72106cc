#include "models/families/rows.h"
#include "models/modules/multipliers.h"

namespace reloom::family {

Family granitemoe() {
  return {
      .model_type = "granitemoe",
      .class_name = "GraniteMoeForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe(), &modules::multipliers()},
      .defaults = R"({
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "num_experts_per_tok": 2,
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
        "logits_scaling": 1})",
      .config = {llama_keys(), attention_bias(), experts_everywhere("num_local_experts"),
                 fixed(kNormalizeTopK, true), key(kEmbeddingScale), key(kScoreScale),
                 key(kResidualScale), key(kLogitsDivisor)},
      .hf = usual_names(),
      .experts = {{ExpertForm::kSaved,
                   {{"block_sparse_moe.router.layer.*", "router"},
                    {"block_sparse_moe.input_linear.*", "experts.gate experts.up"},
                    {"block_sparse_moe.output_linear.*", "experts.down"}}},
                  {ExpertForm::kInMemory,
                   {{"block_sparse_moe.router.*", "router"},
                    {"block_sparse_moe.experts.gate_up_proj", "experts.gate experts.up"},
                    {"block_sparse_moe.experts.down_proj", "experts.down"}}},
                  // Quantized, as llm-compressor writes them and vLLM loads them.
                  {ExpertForm::kApart,
                   {{"block_sparse_moe.router.layer.* block_sparse_moe.router.*", "router"},
                    {"block_sparse_moe.experts.{}.gate_proj.*", "experts.gate"},
                    {"block_sparse_moe.experts.{}.up_proj.*", "experts.up"},
                    {"block_sparse_moe.experts.{}.down_proj.*", "experts.down"}}}},
      .megatron = {.lacking = "Megatron has nothing for its residual_multiplier, and "
                              "Megatron-Bridge no Granite; --to automodel can hold it"},
      .presets = {{"granite-3.1-1b-a400m", "{}", R"({
                     "num_hidden_layers": 24, "vocab_size": 49155, "hidden_size": 1024,
                     "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8,
                     "num_local_experts": 32, "num_experts_per_tok": 8, "rope_theta": 1.5e6,
                     "max_position_embeddings": 131072, "tie_word_embeddings": true,
                     "embedding_multiplier": 12, "attention_multiplier": 0.015625,
                     "residual_multiplier": 0.22, "logits_scaling": 6})"},
                  {"tiny-granite-moe", kTiny, R"({
                     "head_dim": 8, "num_local_experts": 4, "embedding_multiplier": 1.5,
                     "attention_multiplier": 0.25, "residual_multiplier": 0.5,
                     "logits_scaling": 2})"}},
  };
}

}  // namespace reloom::family
