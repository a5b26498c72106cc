#pragma once

#include "base/runner.h"
#include "plan/checked_reader.h"
#include "reloom/reloom.h"

namespace reloom {

// f32, [sequences, length, vocabulary]. All that it read has passed its CRC when it returns.
Tensor compute_logits(CheckedReader& reader, const Tokens& tokens, Runner& runner);

}  // namespace reloom
