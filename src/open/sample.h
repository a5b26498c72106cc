#pragma once

#include "checkpoint/checkpoint.h"

namespace reloom {

// A checkpoint of random weights that exist only as they are read. Each value depends on the seed
// and its place alone.
Checkpoint sample_checkpoint(const SampleOptions& options);

}  // namespace reloom
