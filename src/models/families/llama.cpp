#include "models/families/rows.h"

namespace reloom::family {

Family llama() {
  return {
      .model_type = "llama",
      .class_name = "LlamaForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp()},
      .defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6})",
      .config = {llama_keys(), attention_bias(), key(kMlpBias)},
      .hf = usual_names(),
      .peft_defaults = true,
      .megatron = {.code = "megatron.bridge.models.llama.llama_provider.",
                   .provider = R"({"apply_rope_fusion": true, "bias_activation_fusion": true,
                                   "bias_dropout_fusion": true, "persist_layer_norm": true})"},
      .presets = {{"tiny-llama", kTiny, "{}"}},
  };
}

}  // namespace reloom::family
