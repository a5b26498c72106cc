// Qwen3.5 and its successors: dense or with experts, and each with or without the tower.

#include "models/bridge_builder.h"
#include "models/families/qwen_rows.h"

namespace reloom::family {
namespace {

constexpr std::string_view kReleasedQwen35 = R"({"text_config": {
  "vocab_size": 248320, "num_attention_heads": 16, "max_position_embeddings": 262144,
  "rope_theta": 1e7, "mtp_num_hidden_layers": 1}})";

constexpr std::string_view kTinyQwen35 = R"({
  "text_config": {"num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "head_dim": 32,
    "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24,
    "mtp_num_hidden_layers": 1, "rope_parameters": {"mrope_section": [2, 1, 1]}},
  "vision_config": {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4,
    "patch_size": 4, "num_position_embeddings": 16, "out_hidden_size": 64},
  "image_token_id": 252, "video_token_id": 253, "vision_start_token_id": 254,
  "vision_end_token_id": 255})";

// The config has no `intermediate_size`, and transformers ignores the three keys of one value.
ConfigRow qwen3_5_expert_keys() {
  return all_of({{[](const Json&, Settings& s) {
                    s.set(kMoeLayers, in_every_layer(s, kExpertMlp));
                    s.set(kDenseWidth, 4 * s[kHidden]);  // Megatron's default.
                  },
                  [](const Settings&, Json& config) { config.erase(kDenseWidth.name); }},
                 key(kExperts, "num_experts num_local_experts"),
                 key(kExpertWidth),
                 key(kExpertsPerToken),
                 fixed(kNormalizeTopK, true),
                 qwen_shared_keys(),
                 only("norm_topk_prob", "true"),
                 only("mlp_only_layers", "[]"),
                 only("decoder_sparse_step", "1")});
}

void add_hybrid_fields(const std::string& stack_spec, Json& model) {
  model["hybrid_stack_spec"] = reference_to(stack_spec);
  model["mtp_hybrid_override_pattern"] = model.contains("num_moe_experts") ? "*E" : "*-";
  model.emplace("moe_layer_freq", PerLayer(model["num_layers"].get<size_t>()));
  model["masked_softmax_fusion"] = true;
  model.erase("rope_scaling");
}

void build_qwen3_5_text(const Json& /*config*/, Json& model) {
  if (!model.contains("hybrid_layer_pattern")) return;
  const std::string code = "megatron.bridge.models.qwen.modeling_qwen35.";
  add_hybrid_fields(code + "hybrid.qwen35_hybrid_stack_spec", model);
  split_for_builder({code + "model_config.Qwen35HybridModelConfig",
                     code + "model_config.Qwen35HybridModelBuilder"},
                    model);
}

void build_qwen3_5(const Json& config, Json& model) {
  const std::string code = "megatron.bridge.models.qwen_vl.";
  add_hybrid_fields(code + "modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec", model);
  model.update({{"attention_softmax_in_fp32", true}, {"bias_activation_fusion", true}});
  model.erase("autocast_dtype");
  finish_multimodal_provider(config, model);
  split_for_builder({code + "qwen35_vl_config.Qwen35VLModelConfig",
                     code + "qwen35_vl_builder.Qwen35VLModelBuilder",
                     code + "qwen35_vl_config.Qwen35VLTransformerConfig",
                     "vision_config patch_size temporal_patch_size image_token_id video_token_id "
                     "vision_start_token_id vision_end_token_id bos_token_id eos_token_id"},
                    model);
}

Family qwen3_5_around(Family text, std::string_view model_type, std::string_view class_name) {
  Family family = with_qwen_tower(std::move(text), {248056, 248057, 248053, 248054});
  family.model_type = model_type;
  family.class_name = class_name;
  family.config.front() =
      all_of({decoder_keys(), head_keys(),
              sectioned_rope_keys(0.25, RopeSpelling::kParameters, "[11, 11, 10]")});
  family.megatron.code =
      "megatron.bridge.models.qwen_vl.qwen35_vl_ megatron.bridge.models.qwen_vl.modeling_qwen35. "
      "megatron.bridge.models.qwen.modeling_qwen35.";
  family.megatron.finish_run_config = build_qwen3_5;
  return family;
}

}  // namespace

Family qwen3_5_text() {
  return {
      .model_type = "qwen3_5_text",
      .class_name = "Qwen3_5ForCausalLM",
      .modules = delta_net_modules(false),
      .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
                      "rms_norm_eps": 1e-6})",
      .config = {all_of({decoder_keys(), head_keys(),
                         sectioned_rope_keys(0.25, RopeSpelling::kParameters)}),
                 silu(), delta_net_keys()},
      .beyond = beyond_qwen,
      .hf = qwen_names({kGatedQueries,
                        {"linear_attn.in_proj_qkv.*", "delta.q delta.k delta.v"},
                        {"linear_attn.in_proj_z.*", "delta.z"},
                        {"linear_attn.in_proj_b.*", "delta.beta"},
                        {"linear_attn.in_proj_a.*", "delta.alpha"}}),
      .stems = qwen_stems(false),
      .mtp_keys = "mtp_num_hidden_layers",
      .megatron = {.lacking_slime = kNoDeltaNetInSlime,
                   .hybrid = FamilyInMegatron::Hybrid::kDoubled,
                   .code = "megatron.bridge.models.qwen.modeling_qwen35.",
                   .provider = kQwenProvider,
                   .finish_run_config = build_qwen3_5_text},
      .presets = {{"tiny-qwen3.5-text", kTinyDeltaNet, R"({"mtp_num_hidden_layers": 1})"}},
  };
}

Family qwen3_5_moe_text() {
  Family family = qwen3_5_text();
  family.model_type = "qwen3_5_moe_text";
  family.class_name = "Qwen3_5MoeForCausalLM";
  family.modules = delta_net_modules(true);
  family.defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
                        "rms_norm_eps": 1e-6, "num_experts_per_tok": 8, "intermediate_size": 1})";
  family.config.push_back(qwen3_5_expert_keys());
  family.config.push_back({key(kMtpFusedExperts).read});
  family.experts = fused_experts(false);
  family.megatron.provider = kDeltaNetMoeProvider;
  family.presets = {{"tiny-qwen3.5-moe-text", kTinyDeltaNet, R"({
    "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 40, "mtp_num_hidden_layers": 1})"}};
  return family;
}

Family qwen3_5() {
  Family family = qwen3_5_around(qwen3_5_text(), "qwen3_5", "Qwen3_5ForConditionalGeneration");
  family.presets = {{"qwen3.5-4b", kReleasedQwen35, R"({"tie_word_embeddings": true,
    "text_config": {"num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 9216},
    "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096,
                      "out_hidden_size": 2560}})"},
                    {"tiny-qwen3.5", kTinyQwen35, R"({"tie_word_embeddings": true,
    "text_config": {"intermediate_size": 96}})"}};
  return family;
}

Family qwen3_5_moe() {
  Family family =
      qwen3_5_around(qwen3_5_moe_text(), "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration");
  family.presets = {{"qwen3.5-35b-a3b", kReleasedQwen35, R"({"text_config": {
    "num_hidden_layers": 40, "hidden_size": 2048, "num_experts": 256, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512}, "vision_config": {"out_hidden_size": 2048}})"},
                    {"tiny-qwen3.5-moe", kTinyQwen35, R"({"text_config": {
    "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 40}})"}};
  return family;
}

}  // namespace reloom::family
