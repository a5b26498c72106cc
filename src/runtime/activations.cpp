#include "runtime/activations.h"

#include <cmath>

namespace reloom {

void convolve(Activations& channels, int64_t length, std::span<const float> taps,
              std::span<const float> bias) {
  const int64_t count = std::ssize(taps) / channels.width();
  // From the last token, so that those before each are still as they came.
  for (int64_t token = channels.count() - 1; token >= 0; --token) {
    const int64_t reach = std::min(count - 1, token % length);
    for (int64_t channel = 0; channel < channels.width(); ++channel) {
      float sum = bias.empty() ? 0 : bias[channel];
      for (int64_t back = reach; back >= 0; --back) {
        sum += taps[(channel + 1) * count - 1 - back] * channels.row(token - back)[channel];
      }
      channels.row(token)[channel] = silu(sum);
    }
  }
}

void rms_norm(const float* in, std::span<const float> weight, double epsilon, float* out) {
  double squares = 0;
  for (size_t i = 0; i < weight.size(); ++i) squares += double{in[i]} * in[i];
  const double mean = squares / static_cast<double>(weight.size());
  const auto scale = static_cast<float>(1 / std::sqrt(mean + epsilon));
  for (size_t i = 0; i < weight.size(); ++i) out[i] = weight[i] * (in[i] * scale);
}

}  // namespace reloom
