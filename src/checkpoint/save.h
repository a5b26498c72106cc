#pragma once

#include "checkpoint/checkpoint.h"
#include "reloom/reloom.h"

namespace reloom {

// Plans every byte, checks the destination, and only then writes.
SaveReport save_checkpoint(const Checkpoint& checkpoint, const fs::path& path, const Target& target,
                           const SaveOptions& options, const RunOptions& run);

}  // namespace reloom
