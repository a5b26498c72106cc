#pragma once

#include <span>
#include <vector>

#include "runtime/rotary.h"
#include "runtime/step.h"

namespace reloom {

// Which keys each token may see. It keeps its choice, for layers that share it.
class Indexer : public Layerwise {
 public:
  using Layerwise::Layerwise;

  // Whether the sequences are long enough for a choice, with a key for every `rate` tokens.
  [[nodiscard]] bool has_choice(int64_t rate) const;
  // Each sequence has a row of `keys` for every `rate` tokens, which a token may see once all of
  // those have come.
  void choose(int layer, const Activations& normed, const Activations& query_latent,
              const Activations& keys, int64_t rate, const Rotary& rotary);
  // Sets to -inf the scores of the keys that the token has not chosen, from its sequence's first.
  void mask(int64_t token, std::span<float> scores) const;

 private:
  Activations queries_;
  Activations weights_;
  std::vector<std::vector<bool>> chosen_;  // By token, then key.
};

// Latent attention's, which has a key for each token.
class TokenIndexer final : public Indexer {
 public:
  explicit TokenIndexer(const PassContext& pass);

  void choose_tokens(int layer, const Activations& normed, const Activations& query_latent);

 private:
  Rotary rotary_;
  Activations keys_;
};

// Each of `count` rows from the `first`, times each line of `in`, goes to that line's row of `out`.
void multiply_rows(const Activations& rows, int64_t first, int64_t count, const Operand& in,
                   float* out, int64_t out_stride);

}  // namespace reloom
