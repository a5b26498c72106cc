#include "kernels/scalar_reductions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/float_bits.h"

namespace reloom {
namespace {

using std::int32_t;
using std::int64_t;
using std::uint64_t;

// Values are equal if these are. Unlike a comparison of floats, it holds under flush-to-zero.
int32_t canonical_bits(float value) {
  const auto bits = std::bit_cast<int32_t>(value);
  const int32_t magnitude = bits & kF32Magnitude;
  if (magnitude > kF32Infinity) return kCanonicalNan;
  return magnitude == 0 ? 0 : bits;
}

uint64_t hash(uint64_t index, uint64_t bits) {
  uint64_t x = (index + 1) * kIndexStep;
  x = (x ^ (x >> kIndexShift)) * kIndexFactor;
  x ^= bits;
  x = (x ^ (x >> kMixShifts[0])) * kMixFactors[0];
  x = (x ^ (x >> kMixShifts[1])) * kMixFactors[1];
  return x ^ (x >> kMixShifts[2]);
}

template <typename Bits>
ByParity<uint64_t> hash_each(int64_t count, const Indices& indices, const Bits& bits_at) {
  ByParity<uint64_t> sums{};
  for (int64_t i = 0; i < count; ++i) {
    const auto position = static_cast<uint64_t>(i);
    sums[position % 2] +=
        hash(indices.first[position % 2] + position / 2 * indices.step, bits_at(i));
  }
  return sums;
}

template <typename Element>
ByParity<uint64_t> hash_bytes(const Values& values, const Indices& indices) {
  return hash_each(values.count, indices, [&](int64_t i) {
    Element element = 0;
    std::memcpy(&element, values.data + i * int64_t{sizeof element}, sizeof element);
    return element;
  });
}

void add_pair(float x, float y, PivotedSums& sums) {
  if (sums.count++ == 0) sums.pivot = {x, y};
  const std::array<double, 2> moved = {x - sums.pivot[0], y - sums.pivot[1]};
  for (size_t side = 0; side < 2; ++side) {
    sums.sum[side] += moved[side];
    sums.squares[side] += moved[side] * moved[side];
  }
  sums.products += moved[0] * moved[1];
}

// Rounded to f32 as in the SIMD kernel, unless that overflows.
double gap_between(float x, float y) {
  return std::isfinite(x - y) ? std::abs(x - y) : std::abs(static_cast<double>(x) - y);
}

}  // namespace

float Values::operator[](int64_t index) const {
  if (dtype == DType::kF32) {
    float value = 0;
    std::memcpy(&value, data + index * 4, sizeof value);
    return value;
  }
  std::uint16_t half = 0;
  std::memcpy(&half, data + index * 2, sizeof half);
  return std::bit_cast<float>(std::uint32_t{half} << kBF16Dropped);
}

Moments& Moments::operator+=(const Moments& other) {
  if (other.count == 0) return *this;
  const double share = other.count / (count + other.count);
  const std::array<double, 2> apart = {other.mean[0] - mean[0], other.mean[1] - mean[1]};
  for (size_t side = 0; side < 2; ++side) {
    mean[side] += apart[side] * share;
    squares[side] += other.squares[side] + apart[side] * apart[side] * count * share;
  }
  products += other.products + apart[0] * apart[1] * count * share;
  count += other.count;
  return *this;
}

double Moments::correlation() const {
  if (squares[0] <= 0 || squares[1] <= 0) return 0;
  return std::clamp(products / std::sqrt(squares[0] * squares[1]), -1.0, 1.0);
}

Contrast& Contrast::operator+=(const Contrast& other) {
  count += other.count;
  largest = std::max(largest, other.largest);
  for (size_t side = 0; side < 2; ++side) non_finite[side] += other.non_finite[side];
  moments += other.moments;
  return *this;
}

Moments PivotedSums::moments() const {
  if (count == 0) return {};
  Moments moments{.count = count, .products = products - sum[0] * sum[1] / count};
  for (size_t side = 0; side < 2; ++side) {
    moments.mean[side] = pivot[side] + sum[side] / count;
    moments.squares[side] = squares[side] - sum[side] * sum[side] / count;
  }
  return moments;
}

ByParity<Contrast> scalar::contrast_values(const Values& first, const Values& second) {
  ByParity<Contrast> found{};
  for (int64_t parity = 0; Contrast & contrast : found) {
    PivotedSums sums;
    for (int64_t i = parity++; i < first.count; i += 2) {
      const float x = first[i];
      const float y = second[i];
      if (std::isfinite(x) && std::isfinite(y)) {
        add_pair(x, y, sums);
        contrast.largest = std::max(contrast.largest, gap_between(x, y));
      }
      if (canonical_bits(x) == canonical_bits(y)) continue;
      ++contrast.count;
      contrast.non_finite[0] += std::isfinite(x) ? 0 : 1;
      contrast.non_finite[1] += std::isfinite(y) ? 0 : 1;
    }
    contrast.moments = sums.moments();
  }
  return found;
}

bool scalar::same_and_ordinary(const Values& first, const Values& second) {
  for (int64_t i = 0; i < first.count; ++i) {
    if (std::bit_cast<int32_t>(first[i]) != std::bit_cast<int32_t>(second[i])) return false;
    if (std::isnan(first[i]) || std::abs(first[i]) >= kHuge) return false;
  }
  return true;
}

ByParity<Census> scalar::count_values(const Values& values) {
  ByParity<Census> found{};
  for (int64_t i = 0; i < values.count; ++i) {
    Census& census = found[static_cast<size_t>(i % 2)];
    census.non_finite += std::isfinite(values[i]) ? 0 : 1;
    census.non_zero += canonical_bits(values[i]) == 0 ? 0 : 1;
    census.huge += std::isfinite(values[i]) && std::abs(values[i]) >= kHuge ? 1 : 0;
  }
  return found;
}

ByParity<uint64_t> scalar::hash_values(const Values& values, const Indices& indices) {
  if (is_weight_dtype(values.dtype)) {
    return hash_each(values.count, indices, [&](int64_t i) {
      return static_cast<std::uint32_t>(canonical_bits(values[i]));
    });
  }
  const int64_t size = size_of(values.dtype);
  if (size == 1) return hash_bytes<std::uint8_t>(values, indices);
  if (size == 2) return hash_bytes<std::uint16_t>(values, indices);
  return size == 4 ? hash_bytes<std::uint32_t>(values, indices)
                   : hash_bytes<uint64_t>(values, indices);
}

}  // namespace reloom
