#include "models/presets.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace reloom {
namespace {

constexpr std::string_view kGptOss = R"({
  "model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
  "num_attention_heads": 64, "quantization_config": {"quant_method": "mxfp4"}})";

constexpr std::string_view kQwen3Moe = R"({
  "model_type": "qwen3_moe", "vocab_size": 151936, "head_dim": 128, "num_experts": 128,
  "norm_topk_prob": true, "rope_theta": 1e6, "max_position_embeddings": 40960})";

constexpr std::string_view kDeepSeek = R"({
  "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432,
  "moe_intermediate_size": 2048, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128,
  "qk_nope_head_dim": 128, "qk_rope_head_dim": 64})";

constexpr std::string_view kGlm = R"({
  "model_type": "glm4_moe", "vocab_size": 151552, "num_attention_heads": 96, "head_dim": 128,
  "attention_bias": true, "rope_theta": 1e6, "num_nextn_predict_layers": 1})";

constexpr std::string_view kTinyLatent = R"({
  "num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96,
  "num_attention_heads": 8, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 12,
  "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1,
  "moe_intermediate_size": 48, "n_routed_experts": 12, "num_experts_per_tok": 4,
  "max_position_embeddings": 16384,
  "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096,
                   "mscale": 1, "mscale_all_dim": 1}})";

constexpr std::string_view kTiny = R"({
  "num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96,
  "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16})";

struct Preset {
  std::string_view name;
  std::string_view base;
  std::string_view changes;
};

constexpr auto kPresets = std::to_array<Preset>({
    {"gpt-oss-20b", kGptOss, R"({"num_hidden_layers": 24, "num_local_experts": 32})"},
    {"gpt-oss-120b", kGptOss, R"({"num_hidden_layers": 36, "num_local_experts": 128})"},
    {"qwen3-30b-a3b", kQwen3Moe,
     R"({"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144,
         "moe_intermediate_size": 768, "num_attention_heads": 32})"},
    {"qwen3-235b-a22b", kQwen3Moe,
     R"({"num_hidden_layers": 94, "hidden_size": 4096, "intermediate_size": 12288,
         "moe_intermediate_size": 1536, "num_attention_heads": 64})"},
    {"deepseek-v3", kDeepSeek,
     R"({"model_type": "deepseek_v3", "vocab_size": 129280, "num_attention_heads": 128,
         "n_routed_experts": 256, "num_nextn_predict_layers": 1, "max_position_embeddings": 163840,
         "rope_scaling": {"rope_type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
                          "original_max_position_embeddings": 4096}})"},
    {"kimi-k2", kDeepSeek,
     R"({"model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64,
         "n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
         "routed_scaling_factor": 2.827, "rope_theta": 50000, "max_position_embeddings": 131072,
         "rope_scaling": {"rope_type": "yarn", "factor": 32, "mscale": 1, "mscale_all_dim": 1,
                          "beta_fast": 1, "original_max_position_embeddings": 4096}})"},
    {"glm-4.5", kGlm,
     R"({"num_hidden_layers": 92, "hidden_size": 5120, "intermediate_size": 12288,
         "moe_intermediate_size": 1536, "n_routed_experts": 160, "first_k_dense_replace": 3,
         "routed_scaling_factor": 2.5, "use_qk_norm": true})"},
    {"glm-4.5-air", kGlm,
     R"({"num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944,
         "moe_intermediate_size": 1408, "n_routed_experts": 128})"},
    {"mixtral-8x7b", R"({"model_type": "mixtral"})",
     R"({"num_hidden_layers": 32, "vocab_size": 32000, "hidden_size": 4096,
         "intermediate_size": 14336, "num_attention_heads": 32, "num_local_experts": 8,
         "max_position_embeddings": 32768})"},
    {"tiny-gpt-oss", kTiny,
     R"({"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2,
         "sliding_window": 8, "quantization_config": {"quant_method": "mxfp4"}})"},
    {"tiny-qwen3-moe", kTiny,
     R"({"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 3,
         "moe_intermediate_size": 48, "norm_topk_prob": true})"},
    {"tiny-llama", kTiny, R"({"model_type": "llama"})"},
    {"tiny-qwen2", kTiny, R"({"model_type": "qwen2"})"},
    {"tiny-qwen3", kTiny, R"({"model_type": "qwen3", "tie_word_embeddings": true})"},
    {"tiny-deepseek-v3", kTinyLatent,
     R"({"model_type": "deepseek_v3", "n_group": 3, "topk_group": 2,
         "num_nextn_predict_layers": 1})"},
    {"tiny-kimi-k2", kTinyLatent, R"({"model_type": "kimi_k2", "n_group": 1, "topk_group": 1})"},
    {"tiny-glm-4.5", kTiny,
     R"({"model_type": "glm4_moe", "n_routed_experts": 12, "num_experts_per_tok": 3,
         "moe_intermediate_size": 48, "attention_bias": true, "use_qk_norm": true,
         "num_nextn_predict_layers": 1})"},
    {"tiny-mixtral", kTiny, R"({"model_type": "mixtral", "num_local_experts": 4})"},
});

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names(kPresets.size());
  std::ranges::transform(kPresets, names.begin(), &Preset::name);
  return names;
}

std::optional<Json> find_preset(std::string_view name) {
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  for (const Preset& preset : kPresets) {
    if (!std::ranges::equal(name, preset.name, {}, lower)) continue;
    Json config = parse_json(preset.base);
    config.update(parse_json(preset.changes));
    return config;
  }
  return std::nullopt;
}

}  // namespace reloom
