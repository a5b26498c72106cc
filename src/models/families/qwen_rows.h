#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "models/families/rows.h"

// Rows that Qwen's families share.
namespace reloom {

// The experts' sizes, with `decoder_sparse_step` and `mlp_only_layers`.
ConfigRow qwen_expert_keys();
// The gated expert that every token visits.
ConfigRow qwen_shared_keys();
// The layers' types, DeltaNet's sizes, the gate on attention and the zero-centred norms.
ConfigRow delta_net_keys();

// Which of transformers' spellings a family's releases use.
enum class RopeSpelling : std::uint8_t { kScaling, kParameters };
// rope_keys(), and the multimodal keys among them. With no `default_sections` those bear on
// nothing, and only stay in the config.
ConfigRow sectioned_rope_keys(std::optional<double> default_share, RopeSpelling spelling,
                              std::string_view default_sections = "");

// The special tokens of a config that leaves them out.
struct VisionTokens {
  std::int64_t image, video, start, end;
};
// The language model under `text_config`, with multimodal RoPE and the vision tower.
Family with_qwen_tower(Family text, VisionTokens defaults);
// Adds what Megatron-Bridge's multimodal models keep besides settings: two tokens and a dtype.
void finish_multimodal_provider(const Json& config, Json& model);

std::vector<const Module*> delta_net_modules(bool experts);

// For Family::beyond.
std::string beyond_qwen(const Json& config);

// usual_names(), after the family's `own` and those of the shared expert, DeltaNet, MTP and the
// tower. They are for these stems.
Places qwen_names(Places own = {});
std::array<Stem, kTowers> qwen_stems(bool multimodal);
// Each head's queries are followed by its gates.
inline constexpr Place kGatedQueries{
    .names = "self_attn.q_proj.*", .parts = "attention.q attention.gate", .groups = &kHeads};
// usual_experts(), for releases with one tensor for all experts' gate and up and one for down.
std::vector<ExpertRows> fused_experts(bool transposed);

constexpr std::string_view kQwenProvider =
    R"({"autocast_dtype": {"_target_": "torch.bfloat16", "_call_": false}})";
constexpr std::string_view kDeltaNetMoeProvider = R"({
  "autocast_dtype": {"_target_": "torch.bfloat16", "_call_": false}, "moe_router_dtype": "fp32",
  "moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 0.001})";
constexpr std::string_view kNoDeltaNetInSlime =
    "slime builds DeltaNet from a plugin of its own, under other keys than Megatron's";

constexpr std::string_view kTinyDeltaNet = R"({
  "num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96,
  "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "linear_num_key_heads": 2,
  "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24})";

}  // namespace reloom
