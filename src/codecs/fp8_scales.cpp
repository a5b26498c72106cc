#include "codecs/fp8_scales.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <tuple>
#include <utility>

#include "kernels/float_bits.h"
#include "kernels/fp8.h"

namespace reloom {
namespace {

// The codes that the search gives a block's largest value. Each keeps that value exact, and puts
// the others elsewhere between their codes. The first is every other encoder's.
constexpr std::array<float, 4> kTopCodes = {scalar::kLargestFp8, 384, 320, 256};

bool holds_exponents(DType dtype) { return !is_weight_dtype(dtype); }

// To nearest even.
float without_low_bits(float value, int bits) {
  const auto word = std::bit_cast<std::uint32_t>(value);
  return std::bit_cast<float>((word + (1U << (bits - 1)) - 1 + (word >> bits & 1)) >> bits << bits);
}

float as_stored(float scale, DType dtype) {
  if (dtype == DType::kBF16) return without_low_bits(scale, kBF16Dropped);
  if (dtype != DType::kF16) return scale;
  // Subnormal ones are so coarse that rounding down would clip.
  return scale < 0x1p-14F ? std::ceil(scale * 0x1p24F) * 0x1p-24F
                          : without_low_bits(scale, kF16Dropped);
}

float quotient_scale(float peak, float top_code, DType dtype) {
  if (peak == 0) return 1;
  return as_stored(std::max(peak / top_code, std::numeric_limits<float>::min()), dtype);
}

// The least that brings the peak within reach: a significand above 464 / 256 carries into the
// exponent. No larger one can do better, and a smaller one would halve the peak.
float power_of_two_scale(float peak) {
  const auto bits = std::bit_cast<std::int32_t>(peak);
  const std::int32_t exponent = std::max(((bits + 0x17FFFF) >> kF32Fraction) - 8, 1);
  return std::bit_cast<float>((bits == 0 ? 127 : exponent) << kF32Fraction);
}

float searched_scale(const SourceLines& block, float peak, DType dtype) {
  float best = quotient_scale(peak, kTopCodes.front(), dtype);
  double least = double{fp8_error(block, best)} * best * best;
  // Another must win even if subnormal codes do their worst to it.
  const double unseen = kFp8SubnormalError * static_cast<double>(block.length);
  for (const float top_code : std::span(kTopCodes).subspan(1)) {
    const float scale = quotient_scale(peak, top_code, dtype);
    const double error = (fp8_error(block, scale) + unseen) * scale * scale;
    if (error < least) std::tie(least, best) = std::pair(error, scale);
  }
  return best;
}

}  // namespace

void load_fp8_scales(const std::byte* cells, DType dtype, std::span<float> scales) {
  if (!holds_exponents(dtype)) {
    std::ignore = convert_lines({plain_encoding(dtype), {{cells}}, {}, 1, std::ssize(scales)},
                                DType::kF32, {{reinterpret_cast<std::byte*>(scales.data())}});
    return;
  }
  for (float& scale : scales) {
    const auto exponent = std::to_integer<std::int32_t>(*cells++);
    // The top bit of the fraction makes 2^-127 of the first, and NaN of the last.
    const std::int32_t fraction = exponent == 0 || exponent == 255 ? kF32LeadingOne / 2 : 0;
    scale = std::bit_cast<float>(exponent << kF32Fraction | fraction);
  }
}

void choose_fp8_scales(const Fp8Form& form, const SourceLines& in, DType dtype,
                       std::span<float> peaks) {
  if (form.power_of_two || holds_exponents(dtype)) {
    const float least = dtype == DType::kF16 ? 0x1p-24F : 0;
    for (float& peak : peaks) peak = std::max(power_of_two_scale(peak), least);
  } else if (form.search && form.block.rows == 1) {
    // In blocks of many rows, the errors of all scales average out to the same.
    const int64_t size = in.encoding == Encoding::kF32 ? 4 : 2;
    for (int64_t at = 0; float& peak : peaks) {
      const int64_t length = std::min(form.block.columns, in.length - at);
      peak = searched_scale({in.encoding, {{in.values.line(0) + at * size}}, {}, 1, length}, peak,
                            dtype);
      at += length;
    }
  } else {
    for (float& peak : peaks) peak = quotient_scale(peak, kTopCodes.front(), dtype);
  }
}

bool store_fp8_scales(std::span<const float> scales, DType dtype, std::byte* cells) {
  if (!holds_exponents(dtype)) {
    const auto* values = reinterpret_cast<const std::byte*>(scales.data());
    return convert_lines({Encoding::kF32, {{values}}, {}, 1, std::ssize(scales)}, dtype, {{cells}});
  }
  for (const float scale : scales) {
    *cells++ = static_cast<std::byte>(std::bit_cast<std::uint32_t>(scale) >> kF32Fraction);
  }
  return true;
}

}  // namespace reloom
