#pragma once

#include <set>
#include <string>

#include "adapters/changes.h"
#include "adapters/live_names.h"

namespace reloom {

// As for a family, within the lists of layers that the adapter reaches. A carried model may also
// store what the trainer never loaded, such as a vision tower or multi-token prediction.
// `changed` has the live names of all that `changes` reaches.
void require_complete(const Targets& targets, const Checkpoint& base, const LiveNames& names,
                      const std::set<std::string>& changed, const Changes& changes);

}  // namespace reloom
