#pragma once

#include <algorithm>
#include <cmath>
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
  void zeros(int64_t count, int64_t width) {
    resize(count, width);
    std::fill_n(data_, count * width, 0.0F);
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
  void scale(int64_t index, float factor) {
    float* to = row(index);
    for (int64_t i = 0; i < width_; ++i) to[i] *= factor;
  }

 private:
  Buffer buffer_;
  float* data_ = nullptr;
  int64_t count_ = 0;
  int64_t width_ = 0;
};

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float silu(float x) { return x / (1 + std::exp(-x)); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }
inline float tanh_gelu(float x) {
  return 0.5F * x * (1 + std::tanh(0.7978845608F * (x + 0.044715F * x * x * x)));
}

// In place, within sequences of `length`: each channel's causal convolution, and then SiLU. A
// channel has a row of `taps`, of which the last weighs the token itself. `bias` may be empty.
void convolve(Activations& channels, int64_t length, std::span<const float> taps,
              std::span<const float> bias);

// As many values as `weight` has. `in` may be `out`.
void rms_norm(const float* in, std::span<const float> weight, double epsilon, float* out);

}  // namespace reloom
