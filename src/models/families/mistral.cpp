#include "models/families/rows.h"

namespace reloom::family {
namespace {

bool mixes_layer_types(const Settings& s) {
  return has_sliding_layers(s) && s.any(kLayerTypes, kFullAttention);
}

}  // namespace

Family mistral() {
  return {
      .model_type = "mistral",
      .class_name = "MistralForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp()},
      .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072,
                      "rms_norm_eps": 1e-6, "sliding_window": 4096})",
      // transformers loads a config with `layer_types` as Ministral, which honours them.
      .config = {llama_keys(), window_everywhere(), layer_types(mixes_layer_types)},
      .hf = usual_names(),
      .peft_defaults = true,
      .megatron = {.code = "megatron.bridge.models.mistral.mistral_provider.",
                   .provider = R"({"cp_comm_type": "a2a", "_target_":
                     "megatron.bridge.models.mistral.mistral_provider.MistralModelProvider"})"},
      .presets = {{"mistral-7b", "{}", R"({
                     "num_hidden_layers": 32, "vocab_size": 32000, "hidden_size": 4096,
                     "intermediate_size": 14336, "num_attention_heads": 32, "rms_norm_eps": 1e-5,
                     "max_position_embeddings": 32768})"},
                  {"tiny-mistral", kTiny, R"({"sliding_window": 8})"}},
  };
}

}  // namespace reloom::family
