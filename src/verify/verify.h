#pragma once

#include "checkpoint/checkpoint.h"
#include "reloom/reloom.h"

namespace reloom {

Verdict verify_pair(const Checkpoint& first, const Checkpoint& second, const VerifyOptions& options,
                    const RunOptions& run);

Verdict verify_alone(const Checkpoint& checkpoint, const VerifyOptions& options,
                     const RunOptions& run);

}  // namespace reloom
