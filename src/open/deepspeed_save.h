#pragma once

#include "open/saves.h"

namespace reloom {

// A folder such as global_step10, of any stage of ZeRO or none: see docs/saves.md.
extern const SaveForm kDeepSpeedSave;

// False if they were deleted, as people do who keep an export, or are in a form that is not read.
bool holds_deepspeed_masters(const Listing& listing);

// Whether the save that was read shows that it left out what was frozen, if anything was.
bool excludes_frozen_tensors(const Checkpoint& checkpoint);

}  // namespace reloom
