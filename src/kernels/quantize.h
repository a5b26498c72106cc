#pragma once

#include <cstdint>
#include <span>

#include "kernels/kernels.h"

// The encoders, by the rules in docs/quantization.md. Their bytes are the same on every SIMD
// target; the last digits of their sums are not.
namespace reloom {

// Sums of squares.
struct Loss {
  double values = 0;
  double errors = 0;
};

// Of an update u that was quantized to q: the sums of u * u and of q * u.
struct Survival {
  double update = 0;
  double left = 0;
};

// The encoders take bf16 or f32 lines, and add to `loss`. They return false for NaN, infinity or a
// magnitude from 1.75 * 2^127 up, which would not decode to a finite one.

// Lines of whole blocks.
[[nodiscard]] bool encode_mxfp4(const SourceLines& in, const Lines<std::byte>& codes,
                                const Lines<std::byte>& scales, Loss& loss);

struct Fp8Rule {
  std::int64_t width = 1;  // Of a block. The last may be narrower.
  bool power_of_two = false;
};
// The lines are one row of blocks, whose f32 scales go to `scales` at any alignment. It is faster
// without a `loss`.
[[nodiscard]] bool encode_fp8(const SourceLines& in, const Fp8Rule& rule,
                              const Lines<std::byte>& codes, std::byte* scales, Loss* loss);

// Part of a row, to f32 at any alignment. It starts a block.
struct Fp8Run {
  std::span<const std::byte> codes;
  const float* scales = nullptr;
  std::int64_t width = 1;
};
void decode_fp8(const Fp8Run& run, std::byte* out);

void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums);

namespace scalar {

[[nodiscard]] bool encode_mxfp4(const SourceLines& in, const Lines<std::byte>& codes,
                                const Lines<std::byte>& scales, Loss& loss);
[[nodiscard]] bool encode_fp8(const SourceLines& in, const Fp8Rule& rule,
                              const Lines<std::byte>& codes, std::byte* scales, Loss* loss);
void decode_fp8(const Fp8Run& run, std::byte* out);
void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums);

// What the SIMD kernels share with these. `largest` is the bits of a magnitude.
constexpr std::int32_t kUnencodable = 0x7F600000;
constexpr float kLargestFp8 = 448;

// The least power of two, with 127 added, that brings the magnitude below 7, from where it
// rounds to 6 at most.
constexpr std::int32_t mxfp4_scale(std::int32_t largest) {
  // A significand of 1.75 or more carries into the exponent.
  const std::int32_t scale = ((largest + 0x200000) >> 23) - 2;
  return scale < 0 ? 0 : scale;
}
float fp8_scale(std::int32_t largest, bool power_of_two);

}  // namespace scalar
}  // namespace reloom
