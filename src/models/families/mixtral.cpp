#include "models/families/rows.h"

namespace reloom::family {

Family mixtral() {
  std::vector<ExpertRows> experts = usual_experts();
  experts.front().places = {{"block_sparse_moe.gate.*", "router"},
                            {"block_sparse_moe.experts.{}.w1.*", "experts.gate"},
                            {"block_sparse_moe.experts.{}.w3.*", "experts.up"},
                            {"block_sparse_moe.experts.{}.w2.*", "experts.down"}};
  return {
      .model_type = "mixtral",
      .class_name = "MixtralForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe()},
      .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072,
                      "rms_norm_eps": 1e-5, "default_theta": 1e6, "num_experts_per_tok": 2})",
      .config = {llama_keys(), window_everywhere(),
                 experts_everywhere("num_local_experts num_experts"), fixed(kNormalizeTopK, true)},
      .hf = usual_names(),
      .experts = experts,
      .peft_defaults = true,
      .presets = {{"mixtral-8x7b", "{}", R"({
                     "num_hidden_layers": 32, "vocab_size": 32000, "hidden_size": 4096,
                     "intermediate_size": 14336, "num_attention_heads": 32, "num_local_experts": 8,
                     "max_position_embeddings": 32768})"},
                  {"tiny-mixtral", kTiny, R"({"num_local_experts": 4})"}},
  };
}

}  // namespace reloom::family
