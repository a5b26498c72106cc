#pragma once

#include <array>
#include <optional>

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
  // What each type of layer has for itself. Later layers may share its last keys and values.
  struct OfType {
    std::optional<Rotary> rotary;
    Activations keys;
    Activations values;
  };

  // Those of the queries, keys, values and gates that the layer has a matrix for.
  void project_heads(int layer, OfType& own);
  // Before the keys' norm.
  void finish_values(int layer, OfType& own);
  // Applies that norm, if the layer has it, and RoPE.
  void encode_positions(int layer, std::string_view norm, const Rotary& rotary, Activations& heads);

  std::array<OfType, 2> types_;  // Full, and sliding.
  Attending attending_;
  Activations queries_;
  Activations gates_;
};

}  // namespace reloom
