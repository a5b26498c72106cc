#pragma once

#include "checkpoint/checkpoint.h"

namespace reloom {

// Recognises the folder, reads its headers and checks that it holds one whole model.
Checkpoint open_checkpoint(const fs::path& path, const OpenOptions& options);

}  // namespace reloom
