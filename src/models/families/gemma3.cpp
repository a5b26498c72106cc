#include "models/families/gemma.h"
#include "models/modules/activation.h"
#include "models/modules/centred_norms.h"
#include "models/modules/sandwich_norms.h"
#include "models/modules/siglip.h"
#include "models/modules/two_layer_types.h"

namespace reloom::family {
namespace {

// Megatron-Bridge drops the head, so a config must not promise it.
void write_siglip_head(const Settings& s, Json& config) {
  if (s[kTrainedAlone]) config["vision_config"]["vision_use_head"] = false;
}

}  // namespace

Family gemma3_text() {
  return {
      .model_type = "gemma3_text",
      .class_name = "Gemma3ForCausalLM",
      .modules = {&modules::decoder(), &modules::centred_norms(), &modules::attention(),
                  &modules::rope(), &modules::sliding_rope(), &modules::mlp(),
                  &modules::activation(), &modules::sandwich_norms(), &modules::gemma3_provider()},
      // The released configs leave out whatever has these values, sizes too.
      .defaults = R"({
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6})",
      .config = {gemma3_keys(), cap_key(kLogitCap, kLogitCap.name)},
      .beyond = beyond_gemma,
      .hf = gemma_names("/lm_head.*"),
      .stems = {{{.layers = "layers.", .root = "model."}}},
      .peft_defaults = true,
      .megatron = {.lacking_slime = kOnlyBridgeBuilds,
                   .one_spec = true,
                   .code = "megatron.bridge.models.gemma.gemma3_provider.",
                   .provider = R"({"_target_":
                     "megatron.bridge.models.gemma.gemma3_provider.Gemma3ModelProvider"})"},
      .presets = {{"gemma-3-1b", "{}", R"({
                     "vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912,
                     "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512,
                     "max_position_embeddings": 32768})"},
                  {"tiny-gemma-3-text", kTiny, R"({
                     "sliding_window": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24,
                     "rope_scaling": {"rope_type": "linear", "factor": 8}})"}},
  };
}

Family gemma3() {
  Family family = gemma3_text();
  family.model_type = "gemma3";
  family.class_name = "Gemma3ForConditionalGeneration";
  family.modules.push_back(&modules::siglip());
  family.config_root = "text_config";
  family.config = {gemma3_keys(), cap_key(kUnusedLogitCap, kLogitCap.name),
                   only("model_type", R"("gemma3_text")", true)};
  family.outer_config = {
      outer_tie(),
      with_image_token_index(tower_keys("vision_config", "siglip_vision_model", modules::siglip())),
      {.write = write_siglip_head}};
  family.hf = gemma_names("/language_model.lm_head.* /lm_head.*", siglip_names(false));
  auto& [text, mtp, vision, audio] = family.stems;
  text.root = "language_model.model. model.language_model. model.";
  vision = {.layers = "encoder.layers.",
            .root =
                "vision_tower.vision_model. vision_tower. model.vision_tower. "
                "model.vision_tower.vision_model."};
  family.experts = {{ExpertForm::kInMemory,
                     gemma_names("/lm_head.*", siglip_names(true)),
                     {{{{.layers = "layers.", .root = "model.language_model."},
                        {},
                        {.layers = "encoder.layers.", .root = "model.vision_tower."}}}}}};
  family.peft_defaults = false;
  family.megatron.root = "language_model.";
  family.megatron.stems[2] = {.layers = "encoder.layers.", .root = "vision_tower."};
  family.megatron.code =
      "megatron.bridge.models.gemma_vl.gemma3_vl_ megatron.bridge.models.gemma.gemma3_provider.";
  family.megatron.provider = R"({"_target_":
    "megatron.bridge.models.gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider"})";
  family.megatron.finish_run_config = finish_gemma_provider;
  family.presets = {{"gemma-3-4b", "{}", R"({
      "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
        "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8}},
      "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27,
        "num_attention_heads": 16, "image_size": 896, "patch_size": 14, "vision_use_head": false}})"},
                    {"tiny-gemma-3", "{}", R"({
      "text_config": {"num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "head_dim": 16,
        "intermediate_size": 96, "num_key_value_heads": 2, "sliding_window": 8,
        "sliding_window_pattern": 2, "query_pre_attn_scalar": 24},
      "vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 2, "image_size": 16, "patch_size": 4, "vision_use_head": false},
      "mm_tokens_per_image": 4})"}};
  return family;
}

}  // namespace reloom::family
