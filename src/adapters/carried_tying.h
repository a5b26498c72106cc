#pragma once

#include "adapters/changes.h"

namespace reloom {

// The changes to a carried model. If they part its embedding from a head that is tied to it,
// `checkpoint` is untied, or else that is an error.
Changes fit_carried_changes(const AdapterSettings& settings, const Container& tensors,
                            Checkpoint& checkpoint);

}  // namespace reloom
