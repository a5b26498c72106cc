#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/quantize.h"

namespace reloom {

// Lines of whole blocks.
[[nodiscard]] bool encode_mxfp4(const SourceLines& in, const Lines<std::byte>& codes,
                                const Lines<std::byte>& scales, Loss& loss);

namespace scalar {

[[nodiscard]] bool encode_mxfp4(const SourceLines& in, const Lines<std::byte>& codes,
                                const Lines<std::byte>& scales, Loss& loss);

// The least power of two, with 127 added, that brings the magnitude below 7, from where it
// rounds to 6 at most.
constexpr std::int32_t mxfp4_scale(std::int32_t largest) {
  // A significand of 1.75 or more carries into the exponent.
  const std::int32_t scale = ((largest + 0x200000) >> 23) - 2;
  return scale < 0 ? 0 : scale;
}

}  // namespace scalar
}  // namespace reloom
