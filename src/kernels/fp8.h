#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/quantize.h"

namespace reloom {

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

namespace scalar {

[[nodiscard]] bool encode_fp8(const SourceLines& in, const Fp8Rule& rule,
                              const Lines<std::byte>& codes, std::byte* scales, Loss* loss);
void decode_fp8(const Fp8Run& run, std::byte* out);

float fp8_scale(std::int32_t largest, bool power_of_two);

}  // namespace scalar
}  // namespace reloom
