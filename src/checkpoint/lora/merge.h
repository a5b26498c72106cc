#pragma once

#include "checkpoint/checkpoint.h"

namespace reloom {

// `base` with an adapter merged into it as it is read. `adapter` is a folder or a hub id.
Checkpoint merge_adapter(Checkpoint base, const fs::path& adapter, const OpenOptions& options);

}  // namespace reloom
