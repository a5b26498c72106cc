#pragma once

#include <cstdint>
#include <span>

#include "kernels/kernels.h"

// What the encoders share. Their rules are in docs/encodings.md. Their bytes are the same on every
// SIMD target; the last digits of their sums are not.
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

// Throws unless the lines are bf16 or f32, and whole blocks of this many values.
void require_encodable(const SourceLines& in, std::int64_t block);

void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums);

namespace scalar {

void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums);

constexpr std::int32_t kUnencodable = 0x7F600000;  // The bits of the least such magnitude.
constexpr float kLargestFp8 = 448;

}  // namespace scalar
}  // namespace reloom
