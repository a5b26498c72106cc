#pragma once

#include "models/modules/attention.h"

// Keys and values come from one short vector for each token, and queries may come from another.
namespace reloom {

inline constexpr Switch kLatent("latent attention");
inline bool is_grouped(const Settings& s) { return !s[kLatent]; }

std::string show_query_rank(const SettingValue& value);
inline constexpr Count kQueryRank("q_lora_rank", show_query_rank);  // 0: one matrix makes them.
inline constexpr Size kLatentRank("kv_lora_rank");
// A head of queries or keys has the unrotated values first.
inline constexpr Size kUnrotatedDim("qk_nope_head_dim");
inline constexpr Size kRotatedDim("qk_rope_head_dim");
inline constexpr Size kValueDim("v_head_dim");
// A pair is two neighbours, and not half the rotated values apart.
inline constexpr Switch kInterleavedRotary("rope_interleave");

// Of the two vectors' norms. transformers does not take it from the config, as the makers' code and
// engines do.
constexpr double kLatentNormEps = 1e-6;
inline constexpr Real kLatentEps("epsilon of the latent norms", kLatentNormEps);
// Megatron is left to use rms_norm_eps there too, as the model was trained.
inline constexpr Switch kTrainsWithOneEps("one epsilon in training");

inline bool has_other_latent_eps(const Settings& s) {
  return s[kLatent] && !same_value(s[kNormEps], s[kLatentEps]);
}

// Both directions of the RoPE that Megatron's latent attention has to itself.
struct Launch;
struct Rope;
void read_latent_rope(const Json& fields, Settings& stated);
void write_latent_yarn(const Rope& rope, Launch& launch);

namespace modules {
const Module& latent_attention();
}  // namespace modules

}  // namespace reloom
