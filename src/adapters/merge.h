#pragma once

#include "checkpoint/checkpoint.h"

namespace reloom {

// `base` with the adapter in `folder` merged into it as it is read.
Checkpoint merge_adapter(Checkpoint base, const fs::path& folder);

}  // namespace reloom
