#pragma once

#include <span>

#include "base/buffer.h"
#include "base/checked.h"

namespace reloom {

// A row of floats for each token, in memory that is reused from layer to layer.
class Activations {
 public:
  // Drops the contents.
  void resize(int64_t count, int64_t width) {
    const int64_t bytes = checked_mul(checked_mul(count, width), sizeof(float));
    data_ = reinterpret_cast<float*>(buffer_.reserve(bytes));
    count_ = count;
    width_ = width;
  }

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t width() const { return width_; }
  [[nodiscard]] float* row(int64_t index) { return data_ + index * width_; }
  [[nodiscard]] const float* row(int64_t index) const { return data_ + index * width_; }
  [[nodiscard]] std::span<const float> all() const {
    return {data_, static_cast<size_t>(count_ * width_)};
  }

  void add(int64_t index, const float* values, float share = 1) {
    float* to = row(index);
    for (int64_t i = 0; i < width_; ++i) to[i] += share * values[i];
  }

 private:
  Buffer buffer_;
  float* data_ = nullptr;
  int64_t count_ = 0;
  int64_t width_ = 0;
};

// As many values as `weight` has. `in` may be `out`.
void rms_norm(const float* in, std::span<const float> weight, double epsilon, float* out);

}  // namespace reloom
