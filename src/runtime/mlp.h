#pragma once

#include <vector>

#include "runtime/activations.h"
#include "runtime/architecture.h"
#include "runtime/projector.h"
#include "runtime/routing.h"

namespace reloom {

// The dense or MoE half of any layer of one model. A dense one is an expert that every token
// chooses, and so is a shared one.
class Mlp {
 public:
  Mlp(Projector& projector, const Architecture& architecture, Routing* given);

  // Adds the layer's output for `normed` to `hidden`.
  void add(int layer, const Activations& normed, Activations& hidden);

 private:
  struct Visit {
    int64_t token = 0;
    float share = 1;
  };
  struct Expert {
    int64_t index = 0;
    std::vector<Visit> visits;
  };

  // Only the experts that some token chose, in order.
  std::vector<Expert> route(int layer, const Activations& normed);
  // `module` is what the names of its three matrices start with.
  void run(int layer, std::string_view module, std::span<const Expert> experts,
           const Activations& normed, Activations& hidden);

  Projector& projector_;
  const Architecture& architecture_;
  Routing* given_;
  std::vector<Operand> in_;  // By expert of a batch.
  // A row for each visit of a batch.
  Activations gates_;
  Activations ups_;
  Activations out_;
};

}  // namespace reloom
