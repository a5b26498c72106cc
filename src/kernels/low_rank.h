#pragma once

#include <cstddef>
#include <cstdint>

namespace reloom {

// The matrix whose value (line, index) is scale * the sum over k of left[k][line] *
// right[k][index].
struct LowRank {
  const float* left = nullptr;
  std::int64_t left_stride = 0;  // From one k to the next, in values.
  const float* right = nullptr;
  std::int64_t right_stride = 0;
  std::int64_t rank = 0;
  float scale = 1;
};

// f32 values, with any alignment.
struct StoredLines {
  std::byte* first = nullptr;
  std::int64_t stride = 0;  // In bytes.
  std::int64_t count = 0;
  std::int64_t length = 0;
};

// Each sum runs from k = 0 up, is scaled, and is then added to its value. Every step rounds to f32,
// so the bits depend neither on the SIMD target nor on how a matrix is cut up or turned.
void add_low_rank(const LowRank& update, const StoredLines& out);

namespace scalar {
// From value `begin` of each line on.
void add_low_rank(const LowRank& update, const StoredLines& out, std::int64_t begin = 0);
}  // namespace scalar

}  // namespace reloom
