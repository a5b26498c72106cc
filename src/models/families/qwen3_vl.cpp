#include "models/families/qwen_rows.h"
#include "models/modules/qwen_vision.h"

namespace reloom::family {
namespace {

constexpr std::string_view kTinyQwenVl = R"({
  "text_config": {"num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "head_dim": 16,
    "intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2,
    "rope_scaling": {"mrope_section": [4, 2, 2]}},
  "vision_config": {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4,
    "patch_size": 4, "num_position_embeddings": 16, "out_hidden_size": 64,
    "deepstack_visual_indexes": [0, 1]},
  "image_token_id": 252, "video_token_id": 253, "vision_start_token_id": 254,
  "vision_end_token_id": 255})";

void build_qwen3_vl_moe(const Json& config, Json& model) {
  finish_multimodal_provider(config, model);
  model["head_dim"] = model["kv_channels"];
}

}  // namespace

Family qwen3_vl() {
  Family family = with_qwen_tower(
      {
          .model_type = "qwen3_vl",
          .class_name = "Qwen3VLForConditionalGeneration",
          .modules = {&modules::decoder(), &modules::attention(), &modules::rope(),
                      &modules::mlp()},
          .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "rms_norm_eps": 1e-6,
                          "max_position_embeddings": 128000, "default_theta": 500000})",
          .config = {decoder_keys(), head_keys(), silu(), attention_bias(), fixed(kQkNorm, true),
                     sectioned_rope_keys({}, RopeSpelling::kScaling, "[24, 20, 20]")},
          .hf = qwen_names(),
          .megatron = {.lacking_slime = "its own model has no vision tower",
                       .code = "megatron.bridge.models.qwen_vl.qwen3_vl_provider.Qwen3VLModel",
                       .provider = R"({"_target_":
                         "megatron.bridge.models.qwen_vl.qwen3_vl_provider.Qwen3VLModelProvider"})",
                       .finish_run_config = finish_multimodal_provider},
          .presets = {{"tiny-qwen3-vl", kTinyQwenVl, R"({"tie_word_embeddings": true})"}},
      },
      {151655, 151656, 151652, 151653});
  family.modules.push_back(&modules::deepstack());
  return family;
}

Family qwen3_vl_moe() {
  Family family = qwen3_vl();
  family.model_type = "qwen3_vl_moe";
  family.class_name = "Qwen3VLMoeForConditionalGeneration";
  family.modules.insert(std::ranges::find(family.modules, &modules::mlp()) + 1, &modules::moe());
  family.defaults = R"({"num_key_value_heads": 16, "rms_norm_eps": 1e-6, "default_theta": 500000,
    "max_position_embeddings": 128000, "decoder_sparse_step": 1, "num_experts_per_tok": 4,
    "intermediate_size": 5632})";
  // transformers ignores the last, and engines take its absence for false.
  family.config.push_back(all_of(
      {qwen_expert_keys(), fixed(kNormalizeTopK, true), only("norm_topk_prob", "true", true)}));
  family.experts = fused_experts(true);
  family.megatron.code = "megatron.bridge.models.qwen_vl.qwen3_vl_provider.Qwen3VLMoE";
  family.megatron.provider = R"({
    "_target_": "megatron.bridge.models.qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider",
    "moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.001})";
  family.megatron.finish_run_config = build_qwen3_vl_moe;
  family.presets = {{"qwen3-vl-30b-a3b", "{}", R"({"vision_config": {"out_hidden_size": 2048},
    "text_config": {"num_hidden_layers": 48, "vocab_size": 151936, "hidden_size": 2048,
      "intermediate_size": 6144, "num_attention_heads": 32, "num_key_value_heads": 4,
      "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
      "rope_theta": 5e6, "max_position_embeddings": 262144}})"},
                    {"tiny-qwen3-vl-moe", kTinyQwenVl, R"({"text_config": {
      "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48}})"}};
  return family;
}

}  // namespace reloom::family
