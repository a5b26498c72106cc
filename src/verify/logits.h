#pragma once

#include <filesystem>
#include <optional>

#include "base/runner.h"
#include "reloom/reloom.h"
#include "runtime/routing.h"
#include "source/checked_reader.h"

namespace reloom {

// All set `max_kl_allowed` to the default for what they compare. Logits that are not finite give
// an infinite KL.

// What comparing two models' weights showed.
enum class Closeness : std::uint8_t {
  kSame,
  kQuantized,          // Every difference is a rounding, and some are to a codec.
  kCoarselyQuantized,  // And some outside the experts are to fewer than 8 bits.
  kOther,
};

// Whether they take the same tokens, and give logits or scores of the same number.
bool have_like_outputs(const Model& first, const Model& second);

// Runs both models on seeded tokens that outrun their sliding windows, unless those are huge. They
// must have like outputs.
LogitsReport compare_logits(CheckedReader& first, CheckedReader& second, Closeness closeness,
                            Runner& runner);

// `file` is safetensors, with `input_ids` and `logits`.
LogitsReport compare_with_recorded(CheckedReader& reader, const std::filesystem::path& file,
                                   std::optional<int64_t> pad_token, Runner& runner);

// The tokens that compare_logits() uses for this model.
Tokens default_tokens(const Model& model);

// `logits` has a row for each token, from a runtime that rounds to 16 bits if `rounded`. With its
// `routing`, the pass follows that, so that only arithmetic is left to differ.
LogitsReport compare_with_live(CheckedReader& reader, const Tokens& tokens,
                               std::span<const float> logits, bool rounded, Routing* routing,
                               Runner& runner);

}  // namespace reloom
