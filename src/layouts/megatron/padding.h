#pragma once

#include <cstdint>
#include <span>

#include "layouts/megatron/settings.h"

namespace reloom {

// Rows of an embedding past the config's vocabulary are padding, or tokens added in training. Only
// the trainer's settings or Megatron's rule can tell which.

constexpr std::string_view kPaddedVocabField = "padded_vocab_size";

struct Embedding {
  std::int64_t rows = 0;
  std::int64_t ranks = 1;  // The tensor parallel size.
};

// Throws unless the rows past `vocab` are known to be padding. `config` may vouch for them with a
// `padded_vocab_size`.
void check_padding(const Embedding& embedding, std::int64_t vocab,
                   std::span<const StatedSettings> trainer, const Json& config);

}  // namespace reloom
