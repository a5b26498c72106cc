#include "layouts/megatron/padding.h"

#include "base/checked.h"

namespace reloom {
namespace {

constexpr int64_t kDefaultMultiple = 128;  // Of make_vocab_size_divisible_by.

int64_t padded(int64_t vocab, int64_t multiple, int64_t ranks) {
  const int64_t step = checked_mul(multiple, ranks);
  return checked_mul(ceil_div(vocab, step), step);
}

// A padded size alone accounts for nothing: Megatron-LM derives it from the tokenizer, which may
// have grown.
bool states_both_sizes(const Json& fields, int64_t rows) {
  const auto vocab = optional_value<int64_t>(fields, "vocab_size");
  return vocab && optional_value<int64_t>(fields, kPaddedVocabField).value_or(*vocab) == rows;
}

}  // namespace

void check_padding(const Embedding& embedding, int64_t vocab,
                   std::span<const StatedSettings> trainer, const Json& config) {
  const auto [rows, ranks] = embedding;
  if (rows <= vocab || optional_value<int64_t>(config, kPaddedVocabField) == rows) return;
  int64_t multiple = kDefaultMultiple;
  for (const StatedSettings& source : trainer) {
    if (states_both_sizes(source.values, rows)) return;
    const auto stated = optional_value<int64_t>(source.values, "make_vocab_size_divisible_by");
    if (stated.value_or(0) > 0) multiple = *stated;
  }
  const int64_t by_rule = padded(vocab, multiple, ranks);
  // The second is a size that was padded once and then given to runs of any TP.
  if (rows == by_rule || rows == padded(vocab, multiple, 1) || rows == padded(vocab, 1, ranks)) {
    return;
  }
  fail(
      "the embedding has {0} rows, but vocab_size is {1}, which Megatron would pad to {2} (a "
      "multiple of {3} at TP {4}). The further rows may be tokens that were added in training. To "
      "keep them, give a config with the vocab_size that was trained, at most {0}; if they are "
      "padding, give one with \"padded_vocab_size\": {0}",
      rows, vocab, by_rule, multiple, ranks);
}

}  // namespace reloom
