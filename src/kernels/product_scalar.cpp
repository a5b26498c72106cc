#include <algorithm>
#include <tuple>
#include <vector>

#include "base/checked.h"
#include "kernels/product.h"
#include "kernels/scalar.h"

namespace reloom {

void Operand::resize(int64_t count, int64_t length) {
  count_ = count;
  length_ = length;
  stride_ = round_up(length, kGroup);
  data_ = reinterpret_cast<float*>(buffer_.reserve(checked_mul(count, stride_ * sizeof(float))));
}

void Operand::set(int64_t index, const float* values) {
  float* to = data_ + index * stride_;
  const int64_t whole = length_ - length_ % kGroup;
  for (int64_t first = 0; first < whole; first += kGroup) {
    for (int64_t pair = 0; pair < kGroup / 2; ++pair) {
      to[first + pair] = values[first + 2 * pair];
      to[first + kGroup / 2 + pair] = values[first + 2 * pair + 1];
    }
  }
  for (int64_t i = whole; i < stride_; ++i) to[place(i)] = i < length_ ? values[i] : 0;
}

namespace scalar {

void multiply(const SourceLines& weights, const Operand& in, float* out, int64_t out_stride) {
  std::vector<float> row(static_cast<size_t>(weights.length));
  for (int64_t r = 0; r < weights.count; ++r) {
    std::ignore = convert_values(weights, r, 0, weights.length, DType::kF32,
                                 reinterpret_cast<std::byte*>(row.data()));
    for (int64_t i = 0; i < in.count(); ++i) {
      // One running sum in fp32 would lose more than the lanes of a vector do.
      double sum = 0;
      for (int64_t k = 0; k < weights.length; ++k) {
        sum += double{row[k]} * in.line(i)[Operand::place(k)];
      }
      out[i * out_stride + r] = static_cast<float>(sum);
    }
  }
}

void blend(const FloatLines& lines, const float* shares, float* out) {
  std::fill_n(out, lines.length, 0.0F);
  for (int64_t r = 0; r < lines.count; ++r) {
    const float* line = lines.first + r * lines.stride;
    for (int64_t k = 0; k < lines.length; ++k) out[k] += shares[r] * line[k];
  }
}

}  // namespace scalar
}  // namespace reloom
