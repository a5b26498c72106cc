#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace reloom {

// The 16-bit value of each code under one scale, split into bytes for a byte shuffle.
struct alignas(32) Mxfp4Values {
  std::array<std::uint8_t, 16> low;
  std::array<std::uint8_t, 16> high;
};

// By scale byte. The scalar decoder fills it, so the extreme scales need no special case.
using Mxfp4Table = std::array<Mxfp4Values, 256>;

const Mxfp4Table& mxfp4_bf16_table();
const Mxfp4Table& mxfp4_f16_table();

// Up to this scale every code fits f16, as 6 * 2^13 does.
constexpr std::size_t kMxfp4LastF16Scale = 127 + 13;

}  // namespace reloom
