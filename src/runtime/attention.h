#pragma once

#include <vector>

#include "runtime/activations.h"
#include "runtime/projector.h"
#include "runtime/rotary.h"

namespace reloom {

// Causal attention over sequences of `length` tokens, for any layer of one model.
class Attention {
 public:
  Attention(Projector& projector, const Architecture& architecture, int64_t length);

  // Adds the layer's attention over `normed` to `hidden`.
  void add(int layer, const Activations& normed, Activations& hidden);

 private:
  struct Scratch {
    Operand queries;
    Activations scores;
  };

  void take_input(const Activations& from);
  void project(int layer, std::string_view matrix, Activations& out);
  // Takes as the input the first values of each row, as many as the norm has, normalised.
  void take_latent(int layer, std::string_view norm, Activations& from);
  // Both make the queries, keys and values from the input.
  void project_heads(int layer);
  void project_latent_heads(int layer);
  void encode_positions(int layer);
  // Writes what the token's queries of one key head gather.
  void attend(int64_t token, int64_t key_head, int64_t window, std::span<const float> sinks,
              Scratch& scratch);

  Projector& projector_;
  const Architecture& architecture_;
  int64_t length_;
  Rotary rotary_;
  std::vector<Scratch> scratch_;
  Operand in_;
  Activations queries_;
  Activations keys_;
  Activations values_;
  Activations query_latent_;
  Activations latent_;
  Activations gathered_;
  Activations out_;
};

}  // namespace reloom
