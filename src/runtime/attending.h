#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/team.h"
#include "kernels/product.h"
#include "runtime/activations.h"

namespace reloom {

// One layer's queries, keys and values, each a row of heads for each token.
struct Heads {
  const Activations& queries;
  const Activations& keys;
  const Activations& values;
  int64_t size;    // Of a head of queries or keys. The rows' widths then give the rest.
  double scale;    // Of the scores.
  int64_t window;  // Keys that a token sees, its own included.
  std::span<const float> sinks{};
  // May set to -inf the scores that a token gives the tokens from `first` to itself.
  std::function<void(int64_t token, int64_t first, std::span<float> scores)> mask{};
};

// The sink takes its share and gives no value. One of -inf takes none.
void softmax(std::span<float> scores, float scale, float sink);

// Causal attention over sequences of `length` tokens.
class Attending {
 public:
  Attending(Team& team, int64_t length) : team_(team), length_(length), scratch_(team.size()) {}

  // What each head of each token gathers. It lasts until the next call.
  Activations& gather(const Heads& heads);

 private:
  struct Scratch {
    Operand queries;
    Activations scores;
  };

  void attend(const Heads& heads, int64_t token, int64_t key_head, Scratch& scratch);

  Team& team_;
  int64_t length_;
  std::vector<Scratch> scratch_;
  Activations gathered_;
};

}  // namespace reloom
