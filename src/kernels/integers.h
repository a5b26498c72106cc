#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/quantize.h"
#include "tensor/dtype.h"

// A value is (code - zero point) * scale, where code and zero point are signed integers. The
// kernels take part of a row, and hold each code in a byte.
namespace reloom {

struct IntegerRule {
  int bits = 4;
  bool biased = true;       // A byte is its code less the lowest, and not in two's complement.
  std::int64_t group = 32;  // The values under one scale.

  [[nodiscard]] float lowest() const { return static_cast<float>(-(1 << (bits - 1))); }
  [[nodiscard]] float highest() const { return -lowest() - 1; }
  // A code's byte is (code + bias()) ^ flip().
  [[nodiscard]] int bias() const { return biased ? 1 << (bits - 1) : 128; }
  [[nodiscard]] int flip() const { return biased ? 0 : 128; }
};

// One of each for every group.
struct GroupScales {
  float* scales = nullptr;
  float* zeros = nullptr;
};

// The scales that are tried for a group whose values reach from `low` <= 0 to `high` >= 0. The
// first is llm-compressor's, to the bit.
struct ScaleSearch {
  static constexpr int kTrials = 4;
  using Trials = std::array<float, kTrials>;

  ScaleSearch(const IntegerRule& rule, DType stored, bool has_zeros, bool searches);

  // To the nearest that the scales' dtype holds, but for overflow.
  [[nodiscard]] float round(float value) const;
  [[nodiscard]] float scale(int trial, float low, float high) const;

  bool asymmetric;
  bool search;  // Otherwise the first is taken.
  // The steps from zero to `high` and to `low`. If asymmetric, the first are those from one to the
  // other, and the second is the code that `low` is put on.
  Trials above{};
  Trials below{};
  // On each error, so that a trial must beat the first by more than the sums' rounding.
  Trials handicap{};
  int dropped_bits = 0;    // Of an f32.
  float least_normal = 0;  // Below it, the dtype's steps are those of `subnormal_shifter`.
  float subnormal_shifter = 0;
  float least = 0;
  float most = 0;
};

// The values are whole groups. False if the dtype cannot hold a scale.
[[nodiscard]] bool choose_integer_scales(std::span<const float> values, const IntegerRule& rule,
                                         const ScaleSearch& search, const GroupScales& out);

// Rounds each quotient to nearest even, and clips it. A scale must be finite, and may be zero.
// False for a value that no encoder takes.
[[nodiscard]] bool encode_integers(std::span<const float> values, const IntegerRule& rule,
                                   const GroupScales& groups, std::byte* codes, Loss& loss);

// To f32 at any alignment.
void decode_integers(std::span<const std::byte> codes, const IntegerRule& rule,
                     const GroupScales& groups, std::byte* out);

// Between two codes and a byte, whose low half is the first.
void pack_nibbles(const std::byte* codes, std::span<std::byte> packed);
void unpack_nibbles(std::span<const std::byte> packed, std::byte* codes);

namespace scalar {

[[nodiscard]] bool choose_integer_scales(std::span<const float> values, const IntegerRule& rule,
                                         const ScaleSearch& search, const GroupScales& out);
[[nodiscard]] bool encode_integers(std::span<const float> values, const IntegerRule& rule,
                                   const GroupScales& groups, std::byte* codes, Loss& loss);
void decode_integers(std::span<const std::byte> codes, const IntegerRule& rule,
                     const GroupScales& groups, std::byte* out);
void pack_nibbles(const std::byte* codes, std::span<std::byte> packed);
void unpack_nibbles(std::span<const std::byte> packed, std::byte* codes);

// A trial's squared errors go to this many sums in turn, and the even ones are added first.
constexpr int kErrorSums = 4;

}  // namespace scalar
}  // namespace reloom
