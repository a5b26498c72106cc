#pragma once

#include <span>
#include <vector>

#include "runtime/step.h"

namespace reloom {

// Gated DeltaNet, a token at a time.
class DeltaNet : public Step {
 public:
  explicit DeltaNet(const PassContext& pass);

  void add(int layer, const Activations& normed, Activations& sum) override;

 private:
  // Replaces one value head of one sequence by what its queries read.
  void recur(int64_t sequence, int64_t head, float rate, float bias, Activations& state);

  int64_t key_heads_;
  int64_t key_dim_;
  int64_t value_heads_;
  int64_t value_dim_;
  std::vector<Activations> states_;  // By member of the team.
  Activations queries_;
  Activations keys_;
  Activations values_;
  Activations gates_;
  Activations strengths_;
  Activations decays_;
};

}  // namespace reloom
