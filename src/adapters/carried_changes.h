#pragma once

#include "adapters/changes.h"

namespace reloom {

// As find_changes, for a model that has no family. The adapter's names lead, and whatever they and
// its config leave open is refused.
Changes find_carried_changes(const AdapterSettings& settings, const Container& tensors,
                             const Checkpoint& base);

}  // namespace reloom
