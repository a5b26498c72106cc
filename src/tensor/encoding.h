#pragma once

#include <cstdint>
#include <string_view>

#include "tensor/dtype.h"

namespace reloom {

// How a weight's values are held. The kernels take all but block FP8, which a source decodes as it
// is read.
enum class Encoding : std::uint8_t { kBF16, kF16, kF32, kMxfp4, kFp8 };

// An MXFP4 block is 32 consecutive values: 16 bytes of codes, low nibble first, and a scale byte.
constexpr std::int64_t kMxfp4Block = 32;
constexpr std::int64_t kMxfp4BlockBytes = 16;

// The values of a matrix that share one FP8 scale. Blocks at its edges may be smaller.
struct Fp8Block {
  std::int64_t rows = 128;
  std::int64_t columns = 128;
  bool operator==(const Fp8Block&) const = default;
};

constexpr bool is_quantized(Encoding encoding) { return encoding >= Encoding::kMxfp4; }

// For a weight dtype.
constexpr Encoding plain_encoding(DType dtype) {
  if (dtype == DType::kF32) return Encoding::kF32;
  return dtype == DType::kF16 ? Encoding::kF16 : Encoding::kBF16;
}

// The narrowest dtype that holds every value of the encoding exactly.
constexpr DType exact_dtype(Encoding encoding) {
  if (encoding == Encoding::kF32 || encoding == Encoding::kFp8) return DType::kF32;
  return encoding == Encoding::kF16 ? DType::kF16 : DType::kBF16;
}

// What its values are written as, unless another dtype is asked for.
constexpr DType default_dtype(Encoding encoding) {
  return is_quantized(encoding) ? DType::kBF16 : exact_dtype(encoding);
}

inline std::string_view name_of(Encoding encoding) {
  if (encoding == Encoding::kFp8) return "fp8-block";
  return is_quantized(encoding) ? "mxfp4" : name_of(exact_dtype(encoding));
}

}  // namespace reloom
