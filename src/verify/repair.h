#pragma once

#include "checkpoint/checkpoint.h"
#include "reloom/reloom.h"

namespace reloom {

RepairReport repair_checkpoint(const Checkpoint& broken, const Checkpoint& base,
                               const fs::path& destination, Target target,
                               const SaveOptions& options, const RunOptions& run);

}  // namespace reloom
