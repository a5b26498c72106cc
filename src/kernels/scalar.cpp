#include "kernels/scalar.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "kernels/float_bits.h"

namespace reloom::scalar {
namespace {

using std::int32_t;
using std::int64_t;
using std::uint16_t;

// Values pass through the bits of an f32, which holds all of them exactly. Only integer operations
// round, so the rounding mode and flush-to-zero have no say.

template <typename T>
T load(const std::byte* values, int64_t index) {
  T value{};
  std::memcpy(&value, values + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

// Adding just under a half, and one more if the result would be odd, sends ties to even.
int32_t shift_to_nearest_even(int32_t value, int shift) {
  return (value + (1 << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

int32_t widen_f16(int32_t half) {
  const int32_t sign = (half & kHalfSign) << 16;
  const int32_t magnitude = half & kHalfMagnitude;
  if (magnitude >= kF16Infinity) return sign | kF32Infinity | (magnitude << kF16Dropped);
  if (magnitude >= kF16LeadingOne) return sign | ((magnitude << kF16Dropped) + kF16Rebias);
  if (magnitude == 0) return sign;
  const auto units = std::bit_cast<int32_t>(static_cast<float>(magnitude));
  return sign | (units - (kF16UnitExponent << kF32Fraction));
}

// As transformers decodes: scale 0 is 2^-127, 255 is 2^128, and what f32 cannot hold is infinite.
int32_t widen_mxfp4(int32_t code, int32_t scale) {
  const int32_t sign = (code & 8) << 28;
  const int32_t magnitude = code & 7;
  if (magnitude == 0) return sign;
  const int32_t exponent = scale + (magnitude >> 1) - 1;
  // Odd codes are 1.5 times a power of two, except that 1 stands for 0.5.
  const int32_t fraction = magnitude == 1 ? 0 : (magnitude & 1) << (kF32Fraction - 1);
  if (exponent >= 255) return sign | kF32Infinity;
  if (exponent <= 0) return sign | ((kF32LeadingOne | fraction) >> (1 - exponent));
  return sign | (exponent << kF32Fraction) | fraction;
}

int32_t widen(const SourceLines& in, int64_t line, int64_t index) {
  const std::byte* values = in.values.line(line);
  if (in.encoding == Encoding::kF32) return load<int32_t>(values, index);
  if (in.encoding == Encoding::kBF16) return load<uint16_t>(values, index) << kBF16Dropped;
  if (in.encoding == Encoding::kF16) return widen_f16(load<uint16_t>(values, index));
  const int32_t pair = load<std::uint8_t>(values, index / 2);
  return widen_mxfp4(index % 2 == 0 ? pair & 15 : pair >> 4,
                     load<std::uint8_t>(in.scales.line(line), index / kMxfp4Block));
}

int32_t narrow_to_bf16(int32_t magnitude) {
  if (magnitude > kF32Infinity) return kBF16QuietNan | (magnitude >> kBF16Dropped);
  return shift_to_nearest_even(magnitude, kBF16Dropped);
}

int32_t narrow_to_f16(int32_t magnitude) {
  if (magnitude > kF32Infinity) return kF16QuietNan | ((magnitude >> kF16Dropped) & kHalfMagnitude);
  const int shift = kF16UnitShift - (magnitude >> kF32Fraction);
  if (shift <= kF16Dropped) {
    return std::min(shift_to_nearest_even(magnitude - kF16Rebias, kF16Dropped), kF16Infinity);
  }
  const int32_t significand = kF32LeadingOne | (magnitude & (kF32LeadingOne - 1));
  return shift_to_nearest_even(significand, std::min(shift, kF16ZeroShift));
}

// False if a finite value became infinite.
bool store(int32_t bits, DType to, std::byte* out) {
  if (to == DType::kF32) {
    std::memcpy(out, &bits, sizeof(bits));
    return true;
  }
  const int32_t magnitude = bits & kF32Magnitude;
  const int32_t narrow = to == DType::kBF16 ? narrow_to_bf16(magnitude) : narrow_to_f16(magnitude);
  const auto half = static_cast<uint16_t>(((bits >> 16) & kHalfSign) | narrow);
  std::memcpy(out, &half, sizeof(half));
  return magnitude == kF32Infinity || narrow != (to == DType::kBF16 ? kBF16Infinity : kF16Infinity);
}

}  // namespace

void check_arguments(const SourceLines& in, DType to) {
  if (!is_weight_dtype(to)) fail("cannot convert weights to {}", name_of(to));
  if (in.encoding == Encoding::kMxfp4 && in.length % kMxfp4Block != 0) {
    fail("a line of {} MXFP4 values is not whole blocks of {}", in.length, kMxfp4Block);
  }
}

bool convert_values(const SourceLines& in, int64_t line, int64_t begin, int64_t end, DType to,
                    std::byte* out) {
  const int64_t size = size_of(to);
  if (in.encoding == plain_encoding(to)) {
    std::copy(in.values.line(line) + begin * size, in.values.line(line) + end * size, out);
    return true;
  }
  bool fits = true;
  for (int64_t index = begin; index < end; ++index, out += size) {
    fits &= store(widen(in, line, index), to, out);
  }
  return fits;
}

bool convert_lines(const SourceLines& in, DType to, const Lines<std::byte>& out) {
  bool fits = true;
  for (int64_t line = 0; line < in.count; ++line) {
    fits &= convert_values(in, line, 0, in.length, to, out.line(line));
  }
  return fits;
}

bool transpose_lines(const SourceLines& in, DType to, const Lines<std::byte>& out) {
  const int64_t size = size_of(to);
  bool fits = true;
  for (int64_t index = 0; index < in.length; ++index) {
    for (int64_t line = 0; line < in.count; ++line) {
      fits &= convert_values(in, line, index, index + 1, to, out.line(index) + line * size);
    }
  }
  return fits;
}

}  // namespace reloom::scalar
