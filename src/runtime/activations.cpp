#include "runtime/activations.h"

#include <cmath>

namespace reloom {

void rms_norm(const float* in, std::span<const float> weight, double epsilon, float* out) {
  double squares = 0;
  for (size_t i = 0; i < weight.size(); ++i) squares += double{in[i]} * in[i];
  const double mean = squares / static_cast<double>(weight.size());
  const auto scale = static_cast<float>(1 / std::sqrt(mean + epsilon));
  for (size_t i = 0; i < weight.size(); ++i) out[i] = weight[i] * (in[i] * scale);
}

}  // namespace reloom
