#pragma once

#include "reloom/reloom.h"
#include "save/planning.h"

namespace reloom {

// A coordinator, such as Ray's driver, takes a save in steps. It calls kBegin, has each part
// written with kHelp, as often as it takes, and calls kFinish.
enum class SaveStep : std::uint8_t { kAll, kBegin, kHelp, kFinish };

// Plans every byte, checks the destination, and only then writes. `base` is `options.base`, and
// `release` is `target.like`.
SaveReport save_checkpoint(const Checkpoint& opened, const fs::path& path, const Target& target,
                           const SaveOptions& options, const RunOptions& run,
                           const Checkpoint* base = nullptr, SaveStep step = SaveStep::kAll,
                           const Checkpoint* release = nullptr);

// `overwritten` is the destination, if its checkpoint is to be replaced.
SaveReport describe_output(const Checkpoint& checkpoint, const Arrangement& arrangement,
                           const FolderPlan& plan, const fs::path& overwritten);

}  // namespace reloom
