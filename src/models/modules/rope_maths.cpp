#include <cmath>

#include "base/error.h"
#include "models/modules/latent_attention.h"
#include "models/modules/rope.h"

namespace reloom {

double Rope::magnitude() const {
  if (scaling != Scaling::kYarn) return 1;
  if (attention_factor) return *attention_factor;
  const auto term = [&](double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
  };
  const double numerator = mscale.value_or(0);
  const double denominator = mscale_all_dim.value_or(0);
  return numerator != 0 && denominator != 0 ? term(numerator) / term(denominator) : term(1);
}

std::optional<Rope::Scaling> scaling_named(std::string_view type) {
  if (type == "default") return Rope::Scaling::kNone;
  if (type == "linear") return Rope::Scaling::kLinear;
  if (type == "yarn") return Rope::Scaling::kYarn;
  if (type == "llama3") return Rope::Scaling::kLlama3;
  return std::nullopt;
}

Rope rope_of(const Settings& settings) {
  const Settings& s = settings;
  const std::optional<Rope::Scaling> scaling = scaling_named(s[kRopeType]);
  if (!scaling) {
    fail("the rope_type {} is not supported; default, linear, yarn and llama3 are", s[kRopeType]);
  }
  return {.theta = s[kTheta],
          .scaling = *scaling,
          .factor = s[kRopeFactor],
          .turning_share = s[kTurningShare],
          .original_positions = s[kOriginalPositions],
          .beta_fast = s[kBetaFast],
          .beta_slow = s[kBetaSlow],
          .truncate = s[kTruncate],
          .attention_factor = s.find(kAttentionFactor),
          .mscale = s.find(kMscale),
          .mscale_all_dim = s.find(kMscaleAllDim),
          .low_freq_factor = s[kLowFreqFactor],
          .high_freq_factor = s[kHighFreqFactor]};
}

Rope rope_in(const Settings& settings, int layer) {
  if (!settings.has(kSlidingTheta) || !slides(settings, layer)) return rope_of(settings);
  Rope rope;
  rope.theta = settings[kSlidingTheta];
  rope.scaling = Rope::Scaling::kLinear;
  rope.factor = settings[kSlidingRopeFactor];
  return rope;
}

std::int64_t rotary_dim_in(const Settings& settings, int layer) {
  const bool own = settings.has(kSlidingTheta) && slides(settings, layer);
  return rotary_dim(head_dim_in(settings, layer),
                    settings[own ? kSlidingRotaryShare : kRotaryShare]);
}

std::int64_t rotary_dim(std::int64_t head_dim, double share) {
  if (share < 0 || share > 1) {
    fail("the rotated share of a head is {}, but must be above 0 and at most 1", share);
  }
  return static_cast<std::int64_t>(static_cast<double>(head_dim) * share);
}

double plain_rotary_share(std::int64_t head_dim, double share) {
  if (share == 1) return 1;
  if (head_dim < 1 || head_dim > 1 << 24) fail("a head has {} values", head_dim);
  const auto whole = static_cast<double>(head_dim);
  const auto rotated = static_cast<double>(rotary_dim(head_dim, share));
  if (rotated == 0) fail("'partial_rotary_factor' is {}, which rotates nothing", share);
  const double plain = rotated / whole;
  return whole * plain < rotated ? std::nextafter(plain, 1.0) : plain;
}

double plain_turning_share(std::int64_t head_dim, double share) {
  const std::int64_t pairs = rotary_dim(head_dim, share) / 2;
  if (pairs == 0) fail("'partial_rotary_factor' is {}, which rotates nothing", share);
  const double plain = static_cast<double>(2 * pairs) / static_cast<double>(head_dim);
  return rotary_dim(head_dim, plain) < 2 * pairs ? std::nextafter(plain, 1.0) : plain;
}

bool has_mscales(const Settings& settings) {
  return settings[kLatent] && settings[kRopeType] == "yarn" &&
         settings.find(kRopeFactor).value_or(2) > 1;
}

double megatron_yarn_magnitude(double factor, std::optional<double> mscale,
                               std::optional<double> mscale_all_dim) {
  const double slope = factor <= 1 ? 0 : 0.1 * std::log(factor);
  if (!mscale || !mscale_all_dim) return 1 + slope;
  return (1 + slope * *mscale) / (1 + slope * *mscale_all_dim);
}

double megatron_mscale(const Rope& rope) {
  const double stated = rope.mscale.value_or(1);
  const double all_dim = rope.mscale_all_dim.value_or(0);
  if (rope.factor <= 1 ||
      same_value(rope.magnitude(), megatron_yarn_magnitude(rope.factor, stated, all_dim))) {
    return stated;
  }
  const double slope = 0.1 * std::log(rope.factor);
  return (rope.magnitude() * (1 + slope * all_dim) - 1) / slope;
}

SettingValue attention_factor_effect(double factor, double magnitude) {
  if (!same_value(magnitude, megatron_yarn_magnitude(factor, {}, {}))) return magnitude;
  return std::string("1 + 0.1 ln factor");
}

}  // namespace reloom
