#include "runtime/mamba.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "models/modules/mamba.h"

namespace reloom {

void Mamba::add(int layer, const Activations& normed, Activations& sum) {
  take_input(normed);
  project(layer, "mamba.z", z_);
  project(layer, "mamba.dt", steps_);
  project_and_convolve(layer, "mamba.x", "mamba.conv_x", x_);
  project_and_convolve(layer, "mamba.b", "mamba.conv_b", b_);
  project_and_convolve(layer, "mamba.c", "mamba.conv_c", c_);

  const std::vector<float> step_biases = read(layer, "mamba.dt_bias");
  const std::vector<float> log_rates = read(layer, "mamba.a_log");
  const std::vector<float> skips = read(layer, "mamba.skip");
  const int64_t heads = steps_.width();
  y_.zeros(x_.count(), x_.width());
  team().for_each(x_.count() / pass().length * heads, [&](int64_t index, size_t) {
    const int64_t head = index % heads;
    scan({head, step_biases[head], std::exp(log_rates[head]), skips[head]},
         index / heads * pass().length);
  });
  gate_and_normalise(read(layer, "mamba.out_norm"));
  add_projection(layer, "mamba.out", y_, sum);
}

void Mamba::scan(const Head& head, int64_t first) {
  const Settings& s = settings();
  const int64_t width = s[kMambaHeadDim];
  const int64_t size = s[kMambaState];
  const int64_t shared = head.index / (s[kMambaHeads] / s[kMambaGroups]) * size;
  const auto shortest = static_cast<float>(s[kShortestStep]);
  const float longest = s[kLongestStep] == 0 ? std::numeric_limits<float>::infinity()
                                             : static_cast<float>(s[kLongestStep]);
  // [size, width], so that the inner loop has no sum to keep in order, and is vectorised.
  std::vector<float> state(size * width);
  for (int64_t token = first; token < first + pass().length; ++token) {
    const float step =
        std::clamp(softplus(steps_.row(token)[head.index] + head.step_bias), shortest, longest);
    const float decay = std::exp(-head.rate * step);
    const float* x = x_.row(token) + head.index * width;
    float* y = y_.row(token) + head.index * width;
    for (int64_t n = 0; n < size; ++n) {
      const float written = b_.row(token)[shared + n] * step;
      const float recalled = c_.row(token)[shared + n];
      float* held = &state[n * width];
      for (int64_t i = 0; i < width; ++i) {
        held[i] = held[i] * decay + written * x[i];
        y[i] += recalled * held[i];
      }
    }
    for (int64_t i = 0; i < width; ++i) y[i] += head.skip * x[i];
  }
}

void Mamba::gate_and_normalise(std::span<const float> weight) {
  const int64_t group = y_.width() / settings()[kMambaGroups];
  team().for_each(y_.count(), [&](int64_t token, size_t) {
    float* y = y_.row(token);
    for (int64_t i = 0; i < y_.width(); ++i) y[i] *= silu(z_.row(token)[i]);
    for (int64_t first = 0; first < y_.width(); first += group) {
      rms_norm(y + first, weight.subspan(first, group), architecture().norm_eps, y + first);
    }
  });
}

}  // namespace reloom
