#pragma once

#include "checkpoint/checkpoint.h"
#include "reloom/patch.h"

namespace reloom {

// Writes the changes as vLLM's sparse_disk backend reads them: see docs/patches.md. `served` is the
// checkpoint that the server started from, and may be `before` itself.
PatchReport write_sparse_disk(const Checkpoint& before, const Checkpoint& after,
                              const Checkpoint& served, const fs::path& path,
                              const DiffOptions& options, const RunOptions& run);

}  // namespace reloom
