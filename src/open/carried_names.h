#pragma once

#include "open/opening.h"

// What can be told of a carried model's names without its family.
namespace reloom {

// What releases hold and transformers does not load, such as multi-token prediction or masks.
bool may_be_absent(std::string_view name, const Json& config);

// Undoes what wrappers and trainers can be seen to have done to them.
void clean_carried_names(Container& container, const Json& config, Checkpoint& checkpoint);

// Throws where a loader can be seen not to take a trainer's names. If the supplied folder has
// weights, theirs are the measure, and a prefix that they lack is removed.
void check_trainers_names(Container& container, const Json& config, const Supplied& supplied,
                          Checkpoint& checkpoint);

}  // namespace reloom
