#pragma once

#include <memory>
#include <vector>

#include "runtime/step.h"

namespace reloom {

// What passes from layer to layer, and how each step's output joins it: here, by adding.
class Stream : public Layerwise {
 public:
  explicit Stream(const PassContext& pass);

  [[nodiscard]] const Activations& hidden() const { return hidden_; }

  virtual void embed();
  virtual void run_layer(int layer);
  // What the head multiplies, for these tokens.
  virtual void finish(Range tokens, Activations& out);

 protected:
  Activations& state() { return hidden_; }
  // In order.
  [[nodiscard]] std::vector<Step*> steps_in(int layer) const;
  // With the norm before it and any after it. `in` may be `sum`.
  void add_step(Step& step, int layer, const Activations& in, Activations& sum);

 private:
  std::vector<std::pair<const Module*, std::unique_ptr<Step>>> steps_;
  Activations hidden_;
  Activations normed_;
  Activations output_;
};

}  // namespace reloom
