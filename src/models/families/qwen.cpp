#include "base/error.h"
#include "models/config.h"
#include "models/families/qwen_rows.h"
#include "models/modules/shared_gate.h"

namespace reloom::family {
namespace {

constexpr std::string_view kCode = "megatron.bridge.models.qwen.qwen_provider.";

constexpr std::string_view kReleasedMoe = R"({
  "vocab_size": 151936, "head_dim": 128, "num_experts": 128, "norm_topk_prob": true,
  "rope_theta": 1e6, "max_position_embeddings": 40960})";

// `sliding_window` counts only with `use_sliding_window`, in the layers that `slides` picks by
// `max_window_layers`.
ConfigRow window(bool (*slides)(int64_t layer, int64_t limit)) {
  return {[slides](const Json& config, Settings& s) {
            if (!is_on(config, "use_sliding_window") || !find_value(config, kWindow.name)) return;
            s.set(kWindow, read_size(config, kWindow.name));
            const auto limit = optional_value<int64_t>(config, "max_window_layers").value_or(28);
            PerLayer types;
            for (int64_t layer = 0; layer < s[kLayers]; ++layer) {
              types.push_back(slides(layer, limit) ? kSlidingAttention : kFullAttention);
            }
            s.set(kLayerTypes, types);
          },
          [](const Settings& s, Json& config) {
            config["use_sliding_window"] = has_sliding_layers(s);
            if (has_sliding_layers(s)) config[kWindow.name] = s[kWindow];
          }};
}

bool from_limit(int64_t layer, int64_t limit) { return layer >= limit; }
bool even_below_limit(int64_t layer, int64_t limit) { return layer % 2 == 0 && layer < limit; }
bool whatever_limit(int64_t /*layer*/, int64_t /*limit*/) { return true; }

}  // namespace

Family qwen2() {
  return {
      .model_type = "qwen2",
      .class_name = "Qwen2ForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp()},
      .defaults = R"({"num_key_value_heads": 32, "max_position_embeddings": 32768,
                      "rms_norm_eps": 1e-6, "sliding_window": 4096})",
      .config = {llama_keys(), window(from_limit), layer_types(has_sliding_layers),
                 fixed(kQkvBias, true)},
      .hf = usual_names(),
      .peft_defaults = true,
      .megatron = {.code = kCode, .provider = kQwenProvider},
      .presets = {{"tiny-qwen2", kTiny, "{}"}},
  };
}

Family qwen2_moe() {
  return {
      .model_type = "qwen2_moe",
      .class_name = "Qwen2MoeForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe(), &modules::shared_gate()},
      .defaults = R"({"num_key_value_heads": 16, "max_position_embeddings": 32768,
                      "rms_norm_eps": 1e-6, "sliding_window": 4096, "decoder_sparse_step": 1,
                      "num_experts_per_tok": 4, "qkv_bias": true, "intermediate_size": 5632})",
      .config = {llama_keys(), window(even_below_limit), layer_types(has_sliding_layers),
                 key(kQkvBias, "qkv_bias"), qwen_expert_keys(), key(kNormalizeTopK),
                 qwen_shared_keys()},
      .beyond = beyond_qwen,
      .hf = qwen_names(),
      .experts = usual_experts(),
      .stems = qwen_stems(false),
      .megatron = {.lacking_slime = "none of its scripts has been checked with this family",
                   .provider = kQwenProvider},
      .presets = {{"qwen1.5-moe-a2.7b", "{}", R"({
                     "num_hidden_layers": 24, "vocab_size": 151936, "hidden_size": 2048,
                     "intermediate_size": 5632, "num_attention_heads": 16, "num_experts": 60,
                     "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
                     "rope_theta": 1e6, "max_position_embeddings": 8192})"},
                  {"tiny-qwen2-moe", kTiny, R"({
                     "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
                     "shared_expert_intermediate_size": 40})"}},
  };
}

Family qwen3() {
  return {
      .model_type = "qwen3",
      .class_name = "Qwen3ForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp()},
      .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
                      "rms_norm_eps": 1e-6, "sliding_window": 4096})",
      .config = {llama_keys(), window(from_limit), layer_types(has_sliding_layers),
                 attention_bias(), fixed(kQkNorm, true)},
      .hf = usual_names(),
      .peft_defaults = true,
      .megatron = {.code = kCode, .provider = kQwenProvider},
      .presets = {{"tiny-qwen3", kTiny, R"({"tie_word_embeddings": true})"}},
  };
}

Family qwen3_moe() {
  return {
      .model_type = "qwen3_moe",
      .class_name = "Qwen3MoeForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe()},
      .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768,
                      "rms_norm_eps": 1e-6, "sliding_window": 4096, "decoder_sparse_step": 1,
                      "num_experts_per_tok": 8})",
      .config = {llama_keys(), window(whatever_limit), attention_bias(), fixed(kQkNorm, true),
                 qwen_expert_keys(), key(kNormalizeTopK)},
      .hf = usual_names(),
      .experts = usual_experts(),
      .megatron = {.code = kCode, .provider = R"({
                     "autocast_dtype": {"_target_": "torch.bfloat16", "_call_": false},
                     "moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.001})"},
      .presets = {{"qwen3-30b-a3b", kReleasedMoe, R"({
                     "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144,
                     "moe_intermediate_size": 768, "num_attention_heads": 32})"},
                  {"qwen3-235b-a22b", kReleasedMoe, R"({
                     "num_hidden_layers": 94, "hidden_size": 4096, "intermediate_size": 12288,
                     "moe_intermediate_size": 1536, "num_attention_heads": 64})"},
                  {"tiny-qwen3-moe", kTiny, R"({
                     "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
                     "norm_topk_prob": true})"}},
  };
}

}  // namespace reloom::family
