#pragma once

#include "checkpoint/checkpoint.h"
#include "containers/container.h"
#include "models/architecture.h"

namespace reloom {

// Looks at the safetensors in the checkpoint's folder that `container` was not read from. It takes
// in multi-token prediction layers, and lists copies and what is no weight as left behind. Any
// other is an error, unless the user `named` the file to read. Adds all that it reads to the
// inputs.
void add_unindexed_weights(const Architecture& architecture, bool named, Container& container,
                           Checkpoint& checkpoint);

}  // namespace reloom
