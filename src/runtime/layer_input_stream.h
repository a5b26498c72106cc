#pragma once

#include "runtime/mlp.h"
#include "runtime/stream.h"

namespace reloom {

// Gemma 4's: each layer may take in an input of its own, and then scales the stream. Its experts
// stand beside an MLP.
class LayerInputStream final : public Stream {
 public:
  explicit LayerInputStream(const PassContext& pass) : Stream(pass), mlp_(pass) {}

  void embed() override;
  void run_layer(int layer) override;

 private:
  void add_side_by_side(int layer);
  void add_layer_input(int layer);
  // Adds `from`, under that norm, to `sum`.
  void add_normed(int layer, std::string_view norm, Activations& from, Activations& sum) const;

  Mlp mlp_;
  Activations inputs_;  // For each token, every layer's.
  Activations in_;
  Activations routed_;
  Activations part_;
  Activations both_;
};

}  // namespace reloom
