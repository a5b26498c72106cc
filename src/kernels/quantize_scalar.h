#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/quantize.h"

// What the encoders' scalar twins share.
namespace reloom::scalar {

constexpr int kFp8Nan = 127;
constexpr std::array<double, 8> kFp4Magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
// Of E4M3, by code.
const std::array<double, kFp8Nan>& fp8_magnitudes();

// Ties go to the even code.
int nearest_code(std::span<const double> magnitudes, double wanted);

std::vector<float> values_of(const SourceLines& in, std::int64_t line, std::int64_t begin,
                             std::int64_t size);
// The bits of the largest magnitude.
std::int32_t largest_of(std::span<const float> values);
// For a value that became this magnitude.
void add_loss(double value, double magnitude, Loss& loss);

}  // namespace reloom::scalar
