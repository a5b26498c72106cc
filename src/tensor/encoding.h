#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "tensor/dtype.h"

namespace reloom {

// The forms in which the kernels take values. A source decodes any other to f32 as it is read.
enum class Encoding : std::uint8_t { kBF16, kF16, kF32, kMxfp4 };

// An MXFP4 block is 32 consecutive values: 16 bytes of codes, low nibble first, and a scale byte.
constexpr std::int64_t kMxfp4Block = 32;
constexpr std::int64_t kMxfp4BlockBytes = 16;

// The planes of a codec that the kernels take.
constexpr std::size_t kFusedCodes = 0;
constexpr std::size_t kFusedScales = 1;

constexpr bool is_packed(Encoding encoding) { return encoding == Encoding::kMxfp4; }

// For a weight dtype.
constexpr Encoding plain_encoding(DType dtype) {
  if (dtype == DType::kF32) return Encoding::kF32;
  return dtype == DType::kF16 ? Encoding::kF16 : Encoding::kBF16;
}

// The narrowest dtype that holds every value of the encoding exactly.
constexpr DType exact_dtype(Encoding encoding) {
  if (encoding == Encoding::kF32) return DType::kF32;
  return encoding == Encoding::kF16 ? DType::kF16 : DType::kBF16;
}

// Of one plane of so many packed values.
constexpr std::int64_t packed_bytes(std::size_t plane, std::int64_t values) {
  return values / kMxfp4Block * (plane == kFusedCodes ? kMxfp4BlockBytes : 1);
}

inline std::string_view name_of(Encoding encoding) {
  return is_packed(encoding) ? "mxfp4" : name_of(exact_dtype(encoding));
}

}  // namespace reloom
