#pragma once

#include <cstdint>

#include "open/saves.h"

namespace reloom {

// A rank's weights do not record their step. This throws if what lies around them shows that the
// ranks are of different ones: their schedulers, their optimizers, or the run's other steps.
void refuse_ranks_of_other_steps(const Listing& listing, int64_t world_size);

}  // namespace reloom
