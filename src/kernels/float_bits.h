#pragma once

#include <cstdint>

// Bit patterns and field widths that the scalar and SIMD casts share.
namespace reloom {

constexpr int kF32Fraction = 23;
constexpr std::int32_t kF32Magnitude = 0x7FFFFFFF;
constexpr std::int32_t kF32Infinity = 0x7F800000;
constexpr std::int32_t kF32LeadingOne = 1 << kF32Fraction;

constexpr std::int32_t kHalfSign = 0x8000;  // Of bf16 and f16 alike.
constexpr std::int32_t kHalfMagnitude = 0x7FFF;

constexpr int kBF16Dropped = 16;  // Fraction bits of f32 that bf16 lacks.
constexpr std::int32_t kBF16Infinity = 0x7F80;
constexpr std::int32_t kBF16QuietNan = 0x7FC0;

constexpr int kF16Dropped = 13;
constexpr std::int32_t kF16LeadingOne = 0x400;
constexpr std::int32_t kF16Infinity = 0x7C00;
constexpr std::int32_t kF16QuietNan = 0x7E00;
// The difference between the exponent biases, in f32's exponent field.
constexpr std::int32_t kF16Rebias = (127 - 15) << kF32Fraction;
// A subnormal f16 counts units of 2^-24.
constexpr std::int32_t kF16UnitExponent = 24;
// An f32 with exponent field e is its 24-bit significand >> (kF16UnitShift - e) such units.
constexpr std::int32_t kF16UnitShift = 127 + kF32Fraction - kF16UnitExponent;
// From this shift on, any significand rounds to zero.
constexpr std::int32_t kF16ZeroShift = 25;

}  // namespace reloom
