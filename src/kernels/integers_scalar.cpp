#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/float_bits.h"
#include "kernels/integers.h"
#include "kernels/quantize_scalar.h"

namespace reloom {
namespace {

// The steps that each trial takes beyond the highest code, or beyond all codes if asymmetric. The
// longer a group, the more its extremes stand out, and the more it pays to clip them. These are the
// best for Granite's weights, where fifty trials would take off only 2% more.
ScaleSearch::Trials extra_steps(const IntegerRule& rule, bool asymmetric) {
  using Trials = ScaleSearch::Trials;
  if (rule.bits > 4) return asymmetric ? Trials{0, -1.25, 1.25, -2.5} : Trials{0.5, 0, 0.75, -0.75};
  if (rule.group <= 64) return asymmetric ? Trials{0, -0.5, 0.5, 1} : Trials{0.5, 0, 0.25, 0.75};
  if (rule.group <= 256) return asymmetric ? Trials{0, 0.75, 1.5, 2} : Trials{0.5, 0, 0.75, 1.5};
  return asymmetric ? Trials{0, 3, 5, 7} : Trials{0.5, 0, 2.5, 4.5};
}

}  // namespace

ScaleSearch::ScaleSearch(const IntegerRule& rule, DType stored, bool has_zeros, bool searches)
    : asymmetric(has_zeros), search(searches) {
  const Trials extra = extra_steps(rule, asymmetric);
  for (int trial = 0; trial < kTrials; ++trial) {
    if (asymmetric) {
      above[trial] = rule.highest() - rule.lowest() + extra[trial];
      below[trial] = rule.lowest() - extra[trial] / 2;
    } else {
      // The second is the rule of quantization-aware training, whose values it finds again. The
      // rest use the one more code that negative values have.
      above[trial] = rule.highest() + extra[trial];
      below[trial] = above[trial] + (trial < 2 ? 0.F : 1.F);
    }
    handicap[trial] = trial == 0 ? 1 : 1 + 0x1p-10F;
  }
  least = std::numeric_limits<float>::min();
  most = std::numeric_limits<float>::max();
  if (stored == DType::kBF16) dropped_bits = kBF16Dropped;
  if (stored == DType::kF16) {
    dropped_bits = kF16Dropped;
    least_normal = 0x1p-14F;
    subnormal_shifter = 0.75F;
    least = 0x1p-24F;
    most = 65504;
  }
}

float ScaleSearch::round(float value) const {
  if (std::abs(value) < least_normal) return value + subnormal_shifter - subnormal_shifter;
  if (dropped_bits == 0) return value;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t unit = 1U << dropped_bits;
  return std::bit_cast<float>((bits + unit / 2 - 1 + (bits >> dropped_bits & 1)) & -unit);
}

float ScaleSearch::scale(int trial, float low, float high) const {
  const float exact = asymmetric ? round(high - low) / above[trial]
                                 : std::max(high / above[trial], -low / below[trial]);
  return std::max(round(exact), least);
}

namespace scalar {
namespace {

// In squared steps.
float error_of(std::span<const float> values, float inverse, float lowest, float highest) {
  std::array<float, kErrorSums> sums{};
  for (size_t at = 0; at < values.size(); ++at) {
    const float steps = values[at] * inverse;
    const float error = steps - std::clamp(std::nearbyint(steps), lowest, highest);
    sums[at % kErrorSums] += error * error;
  }
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

}  // namespace

bool choose_integer_scales(std::span<const float> values, const IntegerRule& rule,
                           const ScaleSearch& search, const GroupScales& out) {
  if (largest_of(values) >= kUnencodable) return false;
  for (std::int64_t group = 0; group * rule.group < std::ssize(values); ++group) {
    const std::span<const float> own = values.subspan(group * rule.group, rule.group);
    const float low = std::min(std::ranges::min(own), 0.F);
    const float high = std::max(std::ranges::max(own), 0.F);
    const float first = search.scale(0, low, high);
    if (first > search.most) return false;
    std::int32_t best = kF32Magnitude;
    for (int trial = 0; trial < (search.search ? ScaleSearch::kTrials : 1); ++trial) {
      const float scale = std::min(search.scale(trial, low, high), search.most);
      float zero = 0;
      if (search.asymmetric) {
        zero = search.round(search.below[trial] - search.round(low / scale));
        zero = std::nearbyint(std::clamp(zero, rule.lowest(), rule.highest()));
      }
      const float ratio = scale / first;
      const float error = error_of(own, 1 / scale, rule.lowest() - zero, rule.highest() - zero) *
                          (ratio * ratio * search.handicap[trial]);
      const std::int32_t rank =
          (std::bit_cast<std::int32_t>(error) & -ScaleSearch::kTrials) | trial;
      if (rank > best) continue;
      best = rank;
      out.scales[group] = scale;
      out.zeros[group] = zero;
    }
  }
  return true;
}

bool encode_integers(std::span<const float> values, const IntegerRule& rule,
                     const GroupScales& groups, std::byte* codes, Loss& loss) {
  if (largest_of(values) >= kUnencodable) return false;
  for (std::int64_t at = 0; at < std::ssize(values); ++at) {
    const float scale = groups.scales[at / rule.group];
    const float zero = groups.zeros[at / rule.group];
    const float steps = std::clamp(scale == 0 ? 0 : std::nearbyint(values[at] / scale),
                                   rule.lowest() - zero, rule.highest() - zero);
    codes[at] =
        static_cast<std::byte>((static_cast<int>(steps + zero) + rule.bias()) ^ rule.flip());
    const double value = values[at];
    const double error = value - steps * scale;
    loss.values += value * value;
    loss.errors += error * error;
  }
  return true;
}

void decode_integers(std::span<const std::byte> codes, const IntegerRule& rule,
                     const GroupScales& groups, std::byte* out) {
  for (std::int64_t at = 0; at < std::ssize(codes); ++at) {
    const int code = (std::to_integer<int>(codes[at]) ^ rule.flip()) - rule.bias();
    const int steps = code - static_cast<int>(groups.zeros[at / rule.group]);
    const float value = static_cast<float>(steps) * groups.scales[at / rule.group];
    std::memcpy(out + at * 4, &value, sizeof value);
  }
}

void pack_nibbles(const std::byte* codes, std::span<std::byte> packed) {
  for (size_t at = 0; at < packed.size(); ++at) packed[at] = codes[2 * at] | codes[2 * at + 1] << 4;
}

void unpack_nibbles(std::span<const std::byte> packed, std::byte* codes) {
  for (const std::byte pair : packed) {
    *codes++ = pair & std::byte{15};
    *codes++ = pair >> 4;
  }
}

}  // namespace scalar
}  // namespace reloom
