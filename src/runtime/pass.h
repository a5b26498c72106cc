#pragma once

#include "reloom/options.h"
#include "runtime/stream.h"

namespace reloom {

// Throws unless they are whole sequences within the vocabulary. Returns the length of one.
int64_t check_tokens(const Tokens& tokens, int64_t vocab);

// As many threads as the runner's limits allow a pass.
int team_size(const Runner& runner);

// One forward pass, taken a step at a time. On one SIMD target, each step's bits depend on the
// tokens and the weights' values alone. Settle the reader before trusting a result.
class Pass {
 public:
  // Checks the tokens, which must outlive it, and embeds them.
  Pass(CheckedReader& reader, const Tokens& tokens, Team& team, Routing* given = nullptr);

  [[nodiscard]] const Activations& hidden() const { return stream_->hidden(); }
  [[nodiscard]] int layers_done() const { return layers_done_; }
  [[nodiscard]] bool finished() const { return layers_done_ == projector_.model().layers(); }

  void run_layer();
  // Runs the layers that are left, then writes a row for each of these tokens.
  void logits(Range tokens, float* out);

 private:
  Projector projector_;
  Architecture architecture_;
  std::unique_ptr<Stream> stream_;
  Activations normed_;
  int64_t layer_bytes_;  // For progress.
  int layers_done_ = 0;
};

}  // namespace reloom
