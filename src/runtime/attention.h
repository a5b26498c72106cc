#pragma once

#include "runtime/attending.h"
#include "runtime/rotary.h"
#include "runtime/step.h"

namespace reloom {

// Grouped attention.
class Attention final : public Step {
 public:
  explicit Attention(const PassContext& pass);

  void add(int layer, const Activations& normed, Activations& sum) override;

 private:
  // Applies that norm, if the layer has it, and RoPE.
  void encode_positions(int layer, std::string_view norm, Activations& heads);

  Rotary rotary_;
  Attending attending_;
  Activations queries_;
  Activations keys_;
  Activations values_;
  Activations gates_;
};

}  // namespace reloom
