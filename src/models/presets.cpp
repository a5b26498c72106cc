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

constexpr std::string_view kTiny = R"({
  "num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96,
  "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16})";

struct Preset {
  std::string_view name;
  std::string_view base;
  std::string_view changes;
};

constexpr std::array<Preset, 9> kPresets = {{
    {"gpt-oss-20b", kGptOss, R"({"num_hidden_layers": 24, "num_local_experts": 32})"},
    {"gpt-oss-120b", kGptOss, R"({"num_hidden_layers": 36, "num_local_experts": 128})"},
    {"qwen3-30b-a3b", kQwen3Moe,
     R"({"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144,
         "moe_intermediate_size": 768, "num_attention_heads": 32})"},
    {"qwen3-235b-a22b", kQwen3Moe,
     R"({"num_hidden_layers": 94, "hidden_size": 4096, "intermediate_size": 12288,
         "moe_intermediate_size": 1536, "num_attention_heads": 64})"},
    {"tiny-gpt-oss", kTiny,
     R"({"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2,
         "sliding_window": 8, "quantization_config": {"quant_method": "mxfp4"}})"},
    {"tiny-qwen3-moe", kTiny,
     R"({"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 3,
         "moe_intermediate_size": 48, "norm_topk_prob": true})"},
    {"tiny-llama", kTiny, R"({"model_type": "llama"})"},
    {"tiny-qwen2", kTiny, R"({"model_type": "qwen2"})"},
    {"tiny-qwen3", kTiny, R"({"model_type": "qwen3", "tie_word_embeddings": true})"},
}};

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
