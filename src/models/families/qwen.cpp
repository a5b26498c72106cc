#include "base/error.h"
#include "models/config.h"
#include "models/families/rows.h"

namespace reloom::family {
namespace {

constexpr std::string_view kCode = "megatron.bridge.models.qwen.qwen_provider.";
constexpr std::string_view kAutocast =
    R"({"autocast_dtype": {"_target_": "torch.bfloat16", "_call_": false}})";

constexpr std::string_view kReleasedMoe = R"({
  "vocab_size": 151936, "head_dim": 128, "num_experts": 128, "norm_topk_prob": true,
  "rope_theta": 1e6, "max_position_embeddings": 40960})";

// `sliding_window` counts only with `use_sliding_window`. With `late`, it starts at the layer
// `max_window_layers`.
ConfigRow window(bool late) {
  return {[late](const Json& config, Settings& s) {
            if (!is_on(config, "use_sliding_window") || !find_value(config, kWindow.name)) return;
            s.set(kWindow, read_size(config, kWindow.name));
            const int64_t first =
                late ? optional_value<int64_t>(config, "max_window_layers").value_or(28) : 0;
            PerLayer types;
            for (int64_t layer = 0; layer < s[kLayers]; ++layer) {
              types.push_back(layer >= first ? kSlidingAttention : kFullAttention);
            }
            s.set(kLayerTypes, types);
          },
          [](const Settings& s, Json& config) {
            config["use_sliding_window"] = has_sliding_layers(s);
            if (has_sliding_layers(s)) config[kWindow.name] = s[kWindow];
          }};
}

void read_moe_layers(const Json& config, Settings& s) {
  const int64_t step = read_size(config, "decoder_sparse_step");
  PerLayer moe;
  for (int64_t layer = 1; layer <= s[kLayers]; ++layer) moe.push_back(layer % step == 0 ? 1 : 0);
  if (const Json* dense = find_value(config, kMoeLayers.name)) {
    if (!dense->is_array()) fail("'mlp_only_layers' should be a list, not {}", json_brief(*dense));
    for (const Json& entry : *dense) {
      const auto layer = static_cast<size_t>(json_as<int64_t>(entry, kMoeLayers.name));
      if (layer < moe.size()) moe[layer] = 0;
    }
  }
  s.set(kMoeLayers, moe);
}

void write_moe_layers(const Settings& s, Json& config) {
  config["decoder_sparse_step"] = 1;
  Json& dense = config[kMoeLayers.name] = Json::array();
  for (int layer = 0; layer < s[kLayers]; ++layer) {
    if (!is_moe_layer(s, layer)) dense.push_back(layer);
  }
}

}  // namespace

Family qwen2() {
  return {
      .model_type = "qwen2",
      .class_name = "Qwen2ForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp()},
      .defaults = R"({"num_key_value_heads": 32, "max_position_embeddings": 32768,
                      "rms_norm_eps": 1e-6, "sliding_window": 4096})",
      .config = {llama_keys(), window(true), layer_types(has_sliding_layers),
                 fixed(kQkvBias, true)},
      .hf = usual_names(),
      .peft_defaults = true,
      .megatron = {.code = kCode, .provider = kAutocast},
      .presets = {{"tiny-qwen2", kTiny, "{}"}},
  };
}

Family qwen3() {
  return {
      .model_type = "qwen3",
      .class_name = "Qwen3ForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp()},
      .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
                      "rms_norm_eps": 1e-6, "sliding_window": 4096})",
      .config = {llama_keys(), window(true), layer_types(has_sliding_layers), attention_bias(),
                 fixed(kQkNorm, true)},
      .hf = usual_names(),
      .peft_defaults = true,
      .megatron = {.code = kCode, .provider = kAutocast},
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
      .config = {llama_keys(), window(false), attention_bias(), fixed(kQkNorm, true),
                 // transformers 4 ignores the second spelling and assumes 128.
                 key(kExperts, "num_experts num_local_experts"), key(kExpertWidth),
                 key(kExpertsPerToken), key(kNormalizeTopK),
                 ConfigRow{read_moe_layers, write_moe_layers}},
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
