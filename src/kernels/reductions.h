#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "tensor/dtype.h"

// Kernels that sum values up. Each answers for the even and the odd positions apart, so gate and up
// need not be parted where they alternate.
namespace reloom {

template <typename T>
using ByParity = std::array<T, 2>;

// Contiguous values in bf16 or f32, at any alignment.
struct Values {
  const std::byte* data = nullptr;
  std::int64_t count = 0;
  DType dtype = DType::kF32;

  [[nodiscard]] Values part(std::int64_t begin, std::int64_t size) const {
    return {data + begin * size_of(dtype), size, dtype};
  }
  [[nodiscard]] Values from(std::int64_t begin) const { return part(begin, count - begin); }
  [[nodiscard]] float operator[](std::int64_t index) const;
};

// Of pairs of values. The last digits depend on the SIMD target.
struct Moments {
  double count = 0;
  std::array<double, 2> mean{};
  std::array<double, 2> squares{};  // Summed about the mean, as the products are.
  double products = 0;

  Moments& operator+=(const Moments& other);
  // Pearson's, or 0 if either side is constant.
  [[nodiscard]] double correlation() const;
};

// Zeros of either sign are equal, and so are all NaNs.
struct Contrast {
  std::int64_t count = 0;                    // Of pairs that differ.
  double largest = 0;                        // Among finite differences.
  std::array<std::int64_t, 2> non_finite{};  // On each side, among the pairs that differ.
  Moments moments;                           // Of all pairs that are finite.

  Contrast& operator+=(const Contrast& other);
};

// Both have one dtype and count.
ByParity<Contrast> contrast_values(const Values& first, const Values& second);

// A magnitude that training does not reach: the largest weights of released models are in the
// hundreds.
constexpr float kHuge = 0x1p20F;

// Whether both hold the same bytes, and every magnitude is below kHuge. They have one dtype and
// count. It takes as long as memcmp.
bool same_and_ordinary(const Values& first, const Values& second);

struct Census {
  std::int64_t non_finite = 0;
  std::int64_t non_zero = 0;
  std::int64_t huge = 0;  // Finite, and from kHuge up.

  Census& operator+=(const Census& other) {
    non_finite += other.non_finite;
    non_zero += other.non_zero;
    huge += other.huge;
    return *this;
  }
  bool operator==(const Census&) const = default;
};

ByParity<Census> count_values(const Values& values);

// Value 2n + p has the index first[p] + n * step.
struct Indices {
  ByParity<std::uint64_t> first{};
  std::uint64_t step = 0;
};

// The wrapping sum of the hashes of index and value that docs/fingerprint.md defines. It also
// takes the dtypes that are no weight's, by their bytes.
ByParity<std::uint64_t> hash_values(const Values& values, const Indices& indices);

}  // namespace reloom
