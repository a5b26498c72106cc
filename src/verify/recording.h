#pragma once

#include <filesystem>

#include "containers/container.h"
#include "reloom/options.h"

namespace reloom {

// A safetensors file of `input_ids` and the `logits` that some stack gave for them.
class Recording {
 public:
  // Throws unless the logits suit the ids and have at least `vocab` columns. `scores` have
  // exactly as many, and may be pooled.
  Recording(const std::filesystem::path& file, int64_t vocab, bool scores);

  [[nodiscard]] const Tokens& tokens() const { return tokens_; }
  [[nodiscard]] DType dtype() const { return logits_.dtype; }
  // Whether it has a row for each sequence, and not for each token.
  [[nodiscard]] bool is_pooled() const { return pooled_; }
  // Writes `vocab` logits. Any further columns are padding.
  void read(int64_t token, float* out) const;

 private:
  Tokens tokens_;
  ContainerTensor logits_;
  int64_t vocab_;
  bool pooled_ = false;
};

}  // namespace reloom
