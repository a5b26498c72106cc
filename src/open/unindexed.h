#pragma once

#include "checkpoint/checkpoint.h"
#include "containers/container.h"
#include "models/settings.h"

namespace reloom {

// What the user has said about them.
struct UnindexedChoice {
  bool takes_mtp = false;    // The folder is also the base that multi-token prediction comes from.
  bool leaves_rest = false;  // The source is a file, and not its folder.
};

// Looks at the safetensors in the checkpoint's folder that `container` was not read from. Copies,
// and what is no weight, are listed as left behind. Nothing tells whether any other is current, so
// it is an error unless the user has chosen. Adds all that is read to the inputs.
void add_unindexed_weights(const Settings& settings, UnindexedChoice choice, Container& container,
                           Checkpoint& checkpoint);

// What the shards of one save have in common: the name, less the shard's number.
std::string series_of(const std::string& name);

}  // namespace reloom
