#pragma once

#include "open/opening.h"

// No config gives a carried model's names and shapes, so something else must show that none of its
// files is missing. These throw if nothing does.
namespace reloom {

// For files of whole tensors.
void require_every_shard(const fs::path& folder, const Container& container);

// For the files of Automodel's ranks, which state neither whole shapes nor how many ranks there
// were.
void require_every_rank(const fs::path& folder, const Container& container, const Json& config,
                        const Supplied& supplied);

}  // namespace reloom
