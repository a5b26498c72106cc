#pragma once

#include "checkpoint/folder_plan.h"
#include "checkpoint/staging.h"
#include "reloom/reloom.h"

namespace reloom {

// Plans every byte, checks the destination, and only then writes. `base` is `options.base`.
SaveReport save_checkpoint(const Checkpoint& checkpoint, const fs::path& path, const Target& target,
                           const SaveOptions& options, const RunOptions& run,
                           const Checkpoint* base = nullptr);

// Two steps of that, for a save that several ranks share.
SaveReport describe_output(const Checkpoint& checkpoint, const Arrangement& arrangement,
                           const FolderPlan& plan);
void write_small_files(const FolderPlan& plan, Staging& staging, bool flush);

}  // namespace reloom
