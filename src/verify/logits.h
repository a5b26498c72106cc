#pragma once

#include <filesystem>

#include "base/runner.h"
#include "plan/checked_reader.h"
#include "reloom/reloom.h"

namespace reloom {

// Both set `max_kl_allowed` to the default for what they compare. Logits that are not finite give
// an infinite KL.

// Runs both models on seeded tokens that outrun their sliding windows. Their vocabularies must be
// equal. `same_values` says that no weight differs.
LogitsReport compare_logits(CheckedReader& first, CheckedReader& second, bool same_values,
                            Runner& runner);

// `file` is safetensors, with `input_ids` and `logits`.
LogitsReport compare_with_recorded(CheckedReader& reader, const std::filesystem::path& file,
                                   Runner& runner);

}  // namespace reloom
