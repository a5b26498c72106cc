#pragma once

#include <vector>

#include "runtime/step.h"

namespace reloom {

// The dense or MoE half of any layer of one model. A dense one is an expert that every token
// chooses, and so is a shared one.
class Mlp final : public Step {
 public:
  explicit Mlp(const PassContext& pass) : Step(pass, "mlp") {}

  void add(int layer, const Activations& normed, Activations& sum) override;
  // The two parts of that in a layer with experts. The router takes `routed`.
  void add_shared(int layer, const Activations& normed, Activations& sum);
  void add_routed(int layer, const Activations& routed, const Activations& normed,
                  Activations& sum);

 private:
  struct Visit {
    int64_t token = 0;
    float share = 1;
  };
  struct Expert {
    int64_t index = 0;
    std::vector<Visit> visits;
  };

  static Expert visited_by_all(const Activations& normed);
  // Only the experts that some token of the input chose, in order.
  std::vector<Expert> route(int layer);
  void run_in_batches(int layer, std::span<const Expert> experts, const Activations& normed,
                      Activations& sum);
  // `module` is what the names of its matrices start with.
  void run(int layer, std::string_view module, std::span<const Expert> experts,
           const Activations& normed, Activations& sum);

  std::vector<Operand> in_;  // By expert of a batch.
  // A row for each visit of a batch.
  Activations gates_;
  Activations ups_;
  Activations out_;
  // A row for each token, where experts have a space of their own.
  Activations latent_in_;
  Activations latent_sum_;
};

}  // namespace reloom
