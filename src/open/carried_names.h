#pragma once

#include "open/opening.h"

// What can be told of a carried model's names without its family.
namespace reloom {

// Removes what torch's wrappers add to names. PEFT's wrapper is an error.
void remove_wrappers(Container& container, Checkpoint& checkpoint);

// Throws for what training leaves in place of weights: an unmerged LoRA, or ungathered tensors.
void refuse_unfinished_weights(const Container& container, const Json& config);

// Throws where a loader can be seen not to take a trainer's names. If the supplied folder has
// weights, theirs are the measure, and a prefix that they lack is removed.
void check_trainers_names(Container& container, const Json& config, const Supplied& supplied,
                          Checkpoint& checkpoint);

}  // namespace reloom
