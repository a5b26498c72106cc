#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/quantize.h"

// E4M3. Lines are cut into blocks of `width` values, of which the last may be narrower.
namespace reloom {

// The largest magnitude of each block, over all lines. False if a value is unencodable.
[[nodiscard]] bool find_block_peaks(const SourceLines& in, std::int64_t width, float* peaks);

struct Fp8Scales {
  const float* values = nullptr;  // One for each block.
  std::int64_t width = 1;
};

// Of encodable values, under positive scales. A quotient past 448 is clipped. It is faster without
// a `loss`.
void encode_fp8(const SourceLines& in, const Fp8Scales& scales, const Lines<std::byte>& codes,
                Loss* loss);

// The squared error of one line under a normal scale that clips nothing, in units of the scale, if
// subnormal codes had four bits like the others. They add at most kFp8SubnormalError a value. It is
// the same on every target, since value i is added to sum i % kFp8ErrorSums.
constexpr double kFp8SubnormalError = 0x1p-20;
constexpr std::int64_t kFp8ErrorSums = 32;
float fp8_error(const SourceLines& line, float scale);

// Part of a row that starts a block, to f32 at any alignment.
void decode_fp8(std::span<const std::byte> codes, const Fp8Scales& scales, std::byte* out);

namespace scalar {

[[nodiscard]] bool find_block_peaks(const SourceLines& in, std::int64_t width, float* peaks);
void encode_fp8(const SourceLines& in, const Fp8Scales& scales, const Lines<std::byte>& codes,
                Loss* loss);
float fp8_error(const SourceLines& line, float scale);
void decode_fp8(std::span<const std::byte> codes, const Fp8Scales& scales, std::byte* out);

// Of the sums of even values and of odd ones, in the order that every target shares.
using HalfSums = std::array<float, kFp8ErrorSums / 2>;
inline float add_sums(std::array<HalfSums, 2> sums) {
  for (size_t i = 0; i < sums[0].size(); ++i) sums[0][i] += sums[1][i];
  for (size_t half = sums[0].size() / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) sums[0][i] += sums[0][i + half];
  }
  return sums[0][0];
}

}  // namespace scalar
}  // namespace reloom
