// Kimi-K2.5: Kimi-K2 with a vision tower.

#include "models/families/kimi_k25.h"

#include <algorithm>
#include <iterator>

#include "models/families/deepseek.h"
#include "models/modules/moon_vision.h"

namespace reloom::family {
namespace {

// The further spellings are Automodel's, and transformers', which undoes only some of its renaming
// when it saves.
Places released_kimi_names() {
  Places names = {
      {"embed_tokens.*", "embedding"},
      {"norm.*", "final_norm"},
      {"/language_model.lm_head.* /lm_head.* /model.language_model.lm_head.*", "head"},
      {"vision_tower.patch_embed.proj.* vision_tower.encoder.patch_embed.proj.*", "vision.patches"},
      {"mm_projector.pre_norm.* multi_modal_projector.pre_norm.*", "vision.projector.norm"},
      {"mm_projector.proj.0.* multi_modal_projector.linear_1.*", "vision.projector.in"},
      {"mm_projector.proj.2.* multi_modal_projector.linear_2.*", "vision.projector.out"}};
  std::ranges::copy(moon_vision_names(), std::back_inserter(names));
  return usual_names(std::move(names));
}

// transformers rotates the halves of a head where the release rotates neighbours.
ExpertRows held_kimi_names() {
  return {ExpertForm::kInMemory,
          {{"/lm_head.*", "head"},
           {"mlp.experts.gate_up_proj", "experts.gate experts.up"},
           {"mlp.experts.down_proj", "experts.down"},
           {"vision_tower.patch_embed.pos_emb.position_embeddings", "vision.positions"},
           {"norm1.*", "moon.attention.norm"},
           {.names = "attn.q_proj.*", .parts = "moon.q", .halved_heads = &kMoonHeads},
           {.names = "attn.k_proj.*", .parts = "moon.k", .halved_heads = &kMoonHeads},
           {"attn.v_proj.*", "moon.v"},
           {"attn.proj.*", "moon.out"},
           {"norm2.*", "moon.mlp.norm"},
           {"mlp.fc1.*", "moon.up"},
           {"mlp.fc2.*", "moon.down"},
           {"vision_tower.final_layernorm.*", "vision.final_norm"},
           {"mm_projector.in_proj.*", "vision.projector.in"},
           {"mm_projector.out_proj.*", "vision.projector.out"}},
          std::array<Stem, kTowers>{{{.layers = "layers.", .root = "model.language_model."},
                                     {},
                                     {.layers = "vision_tower.layers.", .root = "model."}}}};
}

}  // namespace

Family kimi_k25() {
  Family kimi = deepseek_v3();
  kimi.model_type = "kimi_k25";
  kimi.class_name = "KimiK25ForConditionalGeneration";
  kimi.modules.back() = &modules::moon_vision();  // In place of multi-token prediction.
  kimi.config_root = "text_config";
  kimi.config.push_back(fixed(kTrainsWithOneEps, true));
  kimi.outer_config = {kimi_outer_keys()};
  kimi.beyond = beyond_kimi_k25;
  kimi.hf = released_kimi_names();
  kimi.experts.insert(kimi.experts.begin() + 1, held_kimi_names());
  kimi.stems = {{{.layers = "layers. blocks.",
                  .root = "language_model.model. model. model.language_model.model."},
                 {},
                 {.layers = "vision_tower.encoder.blocks.", .root = " model."}}};
  kimi.megatron.lacking_slime = "it has no model with this vision tower";
  kimi.megatron.root = "language_model.";
  kimi.megatron.stems[2] = {.layers = "vision_tower.encoder.blocks."};
  kimi.megatron.code = "megatron.bridge.models.kimi_vl.";
  kimi.megatron.provider = R"({"_target_":
    "megatron.bridge.models.kimi_vl.kimi_k25_vl_provider.KimiK25VLModelProvider"})";
  kimi.megatron.finish_run_config = add_kimi_tokens;
  kimi.megatron.note =
      "Megatron-Bridge builds the vision tower from the release's own code: set hf_model_path to a "
      "folder that has it, such as the checkpoint's hf/, and trust_remote_code";
  kimi.presets = {{"kimi-k2.5", R"({"tie_word_embeddings": false, "vision_config": {}})", R"({
                     "text_config": {"num_hidden_layers": 61, "vocab_size": 163840,
                       "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 64,
                       "moe_intermediate_size": 2048, "n_routed_experts": 384, "q_lora_rank": 1536,
                       "kv_lora_rank": 512, "v_head_dim": 128, "qk_nope_head_dim": 128,
                       "qk_rope_head_dim": 64, "first_k_dense_replace": 1, "n_group": 1,
                       "topk_group": 1, "routed_scaling_factor": 2.827, "rms_norm_eps": 1e-5,
                       "max_position_embeddings": 262144, "rope_theta": 50000,
                       "rope_scaling": {"rope_type": "yarn", "factor": 64, "mscale": 1,
                         "mscale_all_dim": 1, "original_max_position_embeddings": 4096}}})"},
                  {"tiny-kimi-k2.5", R"({"tie_word_embeddings": false})", R"({
                     "text_config": {"num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64,
                       "intermediate_size": 96, "num_attention_heads": 8, "q_lora_rank": 48,
                       "kv_lora_rank": 32, "v_head_dim": 12, "qk_nope_head_dim": 16,
                       "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "n_routed_experts": 12,
                       "moe_intermediate_size": 48, "num_experts_per_tok": 4, "n_group": 1,
                       "topk_group": 1},
                     "vision_config": {"num_hidden_layers": 2, "hidden_size": 32, "patch_size": 4,
                       "intermediate_size": 48, "num_attention_heads": 2, "pos_emb_height": 4,
                       "pos_emb_width": 6}})"}};
  return kimi;
}

}  // namespace reloom::family
