#pragma once

#include "base/runner.h"
#include "reloom/reloom.h"
#include "source/checked_reader.h"

namespace reloom {

// f32, [sequences, length, vocabulary or labels]. All that it read has passed its CRC when it
// returns.
Tensor compute_logits(CheckedReader& reader, const Tokens& tokens, Runner& runner);

}  // namespace reloom
