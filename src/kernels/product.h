#pragma once

#include <cstdint>

#include "base/buffer.h"
#include "kernels/kernels.h"

// Matrix products in fp32, with weights that are decoded in registers. Unlike the other kernels'
// results, their last bits depend on the SIMD target.
namespace reloom {

// The vectors that a matrix is applied to, in the order that the kernels meet their values: of each
// 32, the even ones and then the odd ones. Two bf16 values or two MXFP4 codes share a lane in
// memory, so weights fall into that order without a shuffle.
class Operand {
 public:
  static constexpr std::int64_t kGroup = kMxfp4Block;

  // Where a line holds value `index`.
  static constexpr std::int64_t place(std::int64_t index) {
    return index / kGroup * kGroup + index % 2 * (kGroup / 2) + index % kGroup / 2;
  }

  // Drops the contents.
  void resize(std::int64_t count, std::int64_t length);
  // Threads may set different lines at once.
  void set(std::int64_t index, const float* values);

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t length() const { return length_; }
  [[nodiscard]] std::int64_t stride() const { return stride_; }
  // Aligned to 64 bytes, and padded with zeros to whole groups.
  [[nodiscard]] const float* line(std::int64_t index) const { return data_ + index * stride_; }

 private:
  Buffer buffer_;
  float* data_ = nullptr;
  std::int64_t count_ = 0;
  std::int64_t length_ = 0;
  std::int64_t stride_ = 0;
};

// out[i * out_stride + r] becomes the dot product of line i of `in` and line r of `weights`. Its
// bits depend on those two lines' values alone: not on the encoding, nor on the other lines in the
// call.
void multiply(const SourceLines& weights, const Operand& in, float* out, std::int64_t out_stride);

// Lines of floats, `stride` floats apart.
struct FloatLines {
  const float* first = nullptr;
  std::int64_t stride = 0;
  std::int64_t count = 0;
  std::int64_t length = 0;
};

// `out` becomes the sum of shares[r] times line r.
void blend(const FloatLines& lines, const float* shares, float* out);

namespace scalar {

void multiply(const SourceLines& weights, const Operand& in, float* out, std::int64_t out_stride);
void blend(const FloatLines& lines, const float* shares, float* out);

}  // namespace scalar
}  // namespace reloom
