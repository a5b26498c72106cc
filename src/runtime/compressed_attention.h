#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "runtime/indexer.h"

namespace reloom {

class CompressedAttention final : public Step {
 public:
  explicit CompressedAttention(const PassContext& pass);

  void add(int layer, const Activations& normed, Activations& sum) override;

 private:
  // What the tokens of one layer have in common.
  struct Sight {
    const Rotary& rotary;
    std::span<const float> sinks;
    int64_t rate;  // 0 if there are no entries.
    bool indexed;
  };
  struct Scratch {
    Operand queries;
    Activations scores;
    std::vector<float> from_entries;
  };

  void project_heads(int layer, const Rotary& rotary);
  // A row of `entries` for each whole group of the input's tokens. The parameters' names start with
  // `compressor`.
  void compress(int layer, std::string_view compressor, const Rotary& rotary, Activations& entries);
  // Replaces the token's queries with what they gather.
  void attend(int64_t token, const Sight& sight, Scratch& scratch);
  void narrow_groups(int layer);

  int64_t size_;  // Of a head.
  int64_t window_;
  Rotary plain_rotary_;
  Rotary compressed_rotary_;
  Rotary index_rotary_;
  Indexer indexer_;
  std::vector<Scratch> scratch_;
  Activations query_latent_;
  Activations heads_;
  Activations keys_;  // They are the values too.
  Activations vectors_;
  Activations gates_;
  Activations entries_;
  Activations index_entries_;
  Activations narrowed_;
};

}  // namespace reloom
