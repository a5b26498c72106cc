#include "models/families/gemma.h"
#include "models/modules/activation.h"
#include "models/modules/clipped_towers.h"
#include "models/modules/layer_inputs.h"
#include "models/modules/sandwich_norms.h"
#include "models/modules/side_by_side.h"
#include "models/modules/tower_keys.h"
#include "models/modules/two_layer_types.h"

namespace reloom::family {

Family gemma4_text() {
  return {
      .model_type = "gemma4_text",
      .class_name = "Gemma4ForCausalLM",
      .modules = {&modules::decoder(), &modules::layer_embeddings(), &modules::attention(),
                  &modules::rope(), &modules::sliding_rope(), &modules::mlp(), &modules::moe(),
                  &modules::side_by_side(), &modules::activation(), &modules::sandwich_norms(),
                  &modules::layer_inputs(), &modules::gemma4_provider()},
      .defaults = R"({
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "sliding_window": 512, "global_head_dim": 512, "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
        "default_rope": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {
          "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})",
      .config = {gemma4_keys()},
      .beyond = beyond_gemma4,
      .hf = gemma4_names(),
      // Quantized releases have a tensor for each expert, which transformers cannot load.
      .experts = {{ExpertForm::kSaved,
                   {{"experts.gate_up_proj", "experts.gate experts.up"},
                    {"experts.down_proj", "experts.down"}}},
                  {ExpertForm::kApart,
                   {{"experts.{}.gate_proj.* moe.experts.{}.gate_proj.*", "experts.gate"},
                    {"experts.{}.up_proj.* moe.experts.{}.up_proj.*", "experts.up"},
                    {"experts.{}.down_proj.* moe.experts.{}.down_proj.*", "experts.down"}}}},
      .stems = {{{.layers = "layers.", .root = "model. model.language_model."}}},
      .megatron = {.lacking_slime = kOnlyBridgeBuilds,
                   .places = gemma4_places(),
                   .one_spec = true,
                   .by_layer_type = "self_attention",
                   .code = "megatron.bridge.models.gemma.gemma4_ "
                           "megatron.bridge.models.gemma.modeling_gemma4."},
      .presets = {{"tiny-gemma-4-text", kTiny, R"({
                     "layer_types": ["sliding_attention", "full_attention", "sliding_attention",
                                     "full_attention"],
                     "sliding_window": 8, "global_head_dim": 32, "num_global_key_value_heads": 1,
                     "attention_k_eq_v": true, "hidden_size_per_layer_input": 0, "num_experts": 12,
                     "enable_moe_block": true, "top_k_experts": 3, "moe_intermediate_size": 48,
                     "final_logit_softcapping": 30})"}},
  };
}

Family gemma4() {
  const Module& vision = modules::clipped_vision();
  const Module& audio = modules::clipped_audio();
  Family family = gemma4_text();
  family.model_type = "gemma4";
  family.class_name = "Gemma4ForConditionalGeneration";
  family.modules.insert(family.modules.end(), {&vision, &audio});
  family.config_root = "text_config";
  family.config.push_back(only("model_type", R"("gemma4_text")", true));
  family.outer_config = {outer_tie(),
                         tower_keys("vision_config", "gemma4_vision", vision, &kHasVisionTower),
                         tower_keys("audio_config", "gemma4_audio", audio, &kHasAudioTower),
                         {read_tower_rope_type}};
  Places towers = vision.megatron;
  towers.insert(towers.end(), audio.megatron.begin(), audio.megatron.end());
  family.hf = gemma4_names(towers);
  family.stems = {{{.layers = "layers.", .root = "model.language_model. model."},
                   {},
                   {.layers = "vision_tower.encoder.layers.", .root = "model."},
                   {.layers = "audio_tower.layers.", .root = "model."}}};
  family.megatron.root = "language_model.";
  for (const size_t tower : {2, 3}) family.megatron.stems[tower] = {family.stems[tower].layers};
  family.megatron.code =
      "megatron.bridge.models.gemma_vl.gemma4_vl_ megatron.bridge.models.gemma.gemma4_ "
      "megatron.bridge.models.gemma.modeling_gemma4.";
  family.megatron.finish_run_config = finish_gemma_provider;
  family.presets = {{"gemma-4-31b", "{}", R"({
      "text_config": {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60,
        "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4,
        "attention_k_eq_v": true, "hidden_size_per_layer_input": 0, "sliding_window": 1024,
        "final_logit_softcapping": 30, "max_position_embeddings": 262144,
        "use_bidirectional_attention": "vision"},
      "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27,
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72, "standardize": true}})"},
                    {"tiny-gemma-4", "{}", R"({
      "text_config": {"num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "head_dim": 16,
        "intermediate_size": 96, "num_key_value_heads": 2, "global_head_dim": 32,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        "sliding_window": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": true,
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 256},
      "vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4,
        "position_embedding_size": 16},
      "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
        "subsampling_conv_channels": [8, 4], "output_proj_dims": 24}})"}};
  return family;
}

}  // namespace reloom::family
