#pragma once

#include <cstdint>
#include <functional>

#include "containers/container.h"

namespace reloom {

// A state dict of which each rank saved its own part with torch.save: one whole tensor of each
// name, with a chunk for each shard. `open` gives a rank's file, and is called on this thread.
// Throws if the files are not those of all ranks of one save, as far as they themselves show.
Container read_torch_ranks(int64_t count, const std::function<BlobPtr(int64_t rank)>& open);

// The parts that one rank's file holds.
Container read_torch_rank(const BlobPtr& blob, int64_t rank);

}  // namespace reloom
