#pragma once

#include <cstddef>
#include <span>

#include "codecs/fp8.h"

// The scales of one row of FP8 blocks. Cells have any alignment.
namespace reloom {

// Up to this, E4M3's largest value is the nearest.
constexpr float kFp8Reach = 464;

void load_fp8_scales(const std::byte* cells, DType dtype, std::span<float> scales);

// Replaces the largest magnitude of each block of these lines by its scale, which the dtype holds
// exactly unless it is too large.
void choose_fp8_scales(const Fp8Form& form, const SourceLines& in, DType dtype,
                       std::span<float> peaks);

// False if one is too large.
[[nodiscard]] bool store_fp8_scales(std::span<const float> scales, DType dtype, std::byte* cells);

}  // namespace reloom
