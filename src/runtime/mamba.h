#pragma once

#include <span>

#include "runtime/step.h"

namespace reloom {

// Mamba-2, a token at a time.
class Mamba final : public Step {
 public:
  explicit Mamba(const PassContext& pass) : Step(pass, "attention") {}

  void add(int layer, const Activations& normed, Activations& sum) override;

 private:
  struct Head {
    int64_t index = 0;
    float step_bias = 0;
    float rate = 0;  // The state is multiplied by exp(-rate * step).
    float skip = 0;
  };

  // Writes the head's part of `y_` for the sequence that starts at the token `first`.
  void scan(const Head& head, int64_t first);
  void gate_and_normalise(std::span<const float> weight);

  Activations z_;
  Activations x_;
  Activations b_;
  Activations c_;
  Activations steps_;
  Activations y_;
};

}  // namespace reloom
