#pragma once

#include <optional>

#include "models/modules/decoder.h"

// Rotary positions. It has settings and no parameters.
namespace reloom {

inline constexpr Positive kTheta("rope_theta");
// Of a head of grouped attention, from its first value. No config can state 0, which is no RoPE.
inline constexpr Positive kRotaryShare("partial_rotary_factor", 1);

inline constexpr std::string_view kRopeScaling = "rope_scaling";  // These names start with it.
inline constexpr Text kRopeType("rope_scaling.rope_type", "default");
inline constexpr Positive kRopeFactor("rope_scaling.factor", 1);
inline constexpr Size kOriginalPositions("rope_scaling.original_max_position_embeddings");
inline constexpr Positive kBetaFast("rope_scaling.beta_fast", 32);
inline constexpr Positive kBetaSlow("rope_scaling.beta_slow", 1);
inline constexpr Switch kTruncate("rope_scaling.truncate", 1);
inline constexpr Real kAttentionFactor("rope_scaling.attention_factor");
inline constexpr Real kMscale("rope_scaling.mscale");
inline constexpr Real kMscaleAllDim("rope_scaling.mscale_all_dim");
inline constexpr Positive kLowFreqFactor("rope_scaling.low_freq_factor", 1);
inline constexpr Positive kHighFreqFactor("rope_scaling.high_freq_factor", 4);
// The share of the rotated pairs that turn at all, from the fastest: "proportional" RoPE.
inline constexpr Positive kTurningShare("partial_rotary_factor of proportional RoPE", 1);

// If the first is stated, sliding layers have these in place of all that. The factor is linear.
inline constexpr Positive kSlidingTheta("rope_local_base_freq");
inline constexpr Positive kSlidingRotaryShare("partial_rotary_factor in sliding layers", 1);
inline constexpr Positive kSlidingRopeFactor("RoPE's factor in sliding layers", 1);

// Those settings, for computing with.
struct Rope {
  enum class Scaling : std::uint8_t { kNone, kLinear, kYarn, kLlama3 };

  double theta = 10000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  double turning_share = 1;
  std::int64_t original_positions = 0;  // YaRN and Llama 3.

  // YaRN.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  std::optional<double> attention_factor;
  std::optional<double> mscale;
  std::optional<double> mscale_all_dim;

  // Llama 3.
  double low_freq_factor = 1;
  double high_freq_factor = 4;

  // What cos and sin are multiplied by: 1, except under YaRN.
  [[nodiscard]] double magnitude() const;
};

// Empty for a rope_type that Reloom cannot compute.
std::optional<Rope::Scaling> scaling_named(std::string_view type);
Rope rope_of(const Settings& settings);
// Of a layer of grouped attention.
Rope rope_in(const Settings& settings, int layer);
std::int64_t rotary_dim_in(const Settings& settings, int layer);

// How many values of a head that share rotates, rounded as in transformers and Megatron.
std::int64_t rotary_dim(std::int64_t head_dim, double share);
// The one share that stands for all which rotate as many.
double plain_rotary_share(std::int64_t head_dim, double share);
// The same for kTurningShare.
double plain_turning_share(std::int64_t head_dim, double share);

// Whether YaRN is compared by its two mscales, which latent attention has in place of an attention
// factor.
bool has_mscales(const Settings& settings);
// What Megatron's YaRN multiplies cos and sin by. Unlike transformers, it honours a zero.
double megatron_yarn_magnitude(double factor, std::optional<double> mscale,
                               std::optional<double> mscale_all_dim);
// The mscale that, with the model's own mscale_all_dim, gives its magnitude in Megatron.
double megatron_mscale(const Rope& rope);
// kAttentionFactor as it is compared. The usual one is text, so that it follows another factor.
SettingValue attention_factor_effect(double factor, double magnitude);

namespace modules {
const Module& rope();
}  // namespace modules

}  // namespace reloom
