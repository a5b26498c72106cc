#include "runtime/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace reloom {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

float single(double value) { return static_cast<float>(value); }

// How much of pair `pair` keeps its frequency: 1 for the fast ones, 0 for the slow.
float yarn_kept(const Rope& rope, double head_dim, float pair) {
  const auto pair_with_turns = [&](double turns) {
    const auto positions = static_cast<double>(rope.original_positions);
    return head_dim * std::log(positions / (turns * kTurn)) / (2 * std::log(rope.theta));
  };
  double low = pair_with_turns(rope.beta_fast);
  double high = pair_with_turns(rope.beta_slow);
  low = std::max(rope.truncate ? std::floor(low) : low, 0.0);
  high = std::min(rope.truncate ? std::ceil(high) : high, head_dim - 1);
  if (low == high) high += 0.001;
  return 1 - std::clamp((pair - single(low)) / single(high - low), 0.0F, 1.0F);
}

float llama3_frequency(const Rope& rope, float plain) {
  const auto positions = static_cast<double>(rope.original_positions);
  const float wavelength = single(kTurn) / plain;
  if (wavelength > single(positions / rope.low_freq_factor)) return plain / single(rope.factor);
  if (wavelength < single(positions / rope.high_freq_factor)) return plain;
  const float kept = (single(positions) / wavelength - single(rope.low_freq_factor)) /
                     single(rope.high_freq_factor - rope.low_freq_factor);
  return (1 - kept) * plain / single(rope.factor) + kept * plain;
}

float frequency(const Rope& rope, float head_dim, float pair) {
  const float period = single(std::pow(double{single(rope.theta)}, 2 * pair / head_dim));
  const float plain = 1 / period;
  if (rope.scaling == Rope::Scaling::kNone) return plain;
  if (rope.scaling == Rope::Scaling::kLinear) return plain / single(rope.factor);
  if (rope.scaling == Rope::Scaling::kLlama3) return llama3_frequency(rope, plain);
  const float kept = yarn_kept(rope, head_dim, pair);
  return 1 / (single(rope.factor) * period) * (1 - kept) + plain * kept;
}

}  // namespace

Rotary::Rotary(const Rope& rope, Range rotated, bool interleaved, int64_t positions)
    : first_(rotated.begin), interleaved_(interleaved) {
  const int64_t pairs = rotated.size / 2;
  const int64_t turning = rotary_dim(rotated.size, rope.turning_share) / 2;
  const float magnitude = single(rope.magnitude());
  turns_.resize(positions, 2 * pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float step =
        pair < turning ? frequency(rope, static_cast<float>(2 * pairs), static_cast<float>(pair))
                       : 0;
    for (int64_t position = 0; position < positions; ++position) {
      const float angle = static_cast<float>(position) * step;
      turns_.row(position)[pair] = std::cos(angle) * magnitude;
      turns_.row(position)[pairs + pair] = std::sin(angle) * magnitude;
    }
  }
}

void Rotary::turn(float* head, int64_t position, float sense) const {
  const int64_t pairs = turns_.width() / 2;
  const float* cosines = turns_.row(position);
  const float* sines = cosines + pairs;
  const int64_t partner = interleaved_ ? 1 : pairs;
  for (int64_t i = 0; i < pairs; ++i) {
    float* pair = head + first_ + (interleaved_ ? 2 * i : i);
    const float a = pair[0];
    const float b = pair[partner];
    pair[0] = a * cosines[i] - b * (sense * sines[i]);
    pair[partner] = b * cosines[i] + a * (sense * sines[i]);
  }
}

}  // namespace reloom
