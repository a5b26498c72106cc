#pragma once

#include <string>
#include <vector>

#include "containers/container.h"
#include "open/deepspeed_states.h"

// Up to ZeRO-2, the model's file holds each master weight once more, rounded. All that is asked of
// those copies here is answered by samples.
namespace reloom::deepspeed {

// Throws if the masters in any rank's file do not round to their copies, as those of another step
// or run do not. `masters` is as cut_joined_groups gives it.
void check_rounded_copies(const Container& masters, const Container& module);

// Throws if they do not round to Trainer's `exported` copy either, as after a run that saved only
// its model into an old step.
void check_exported_copy(const Container& masters, const Container& exported);

// Without ZeRO, nothing but its values tells whose master a tensor is. Gives those that round to
// exactly one copy, under its names. `unpaired` gets the number of the others.
Container pair_masters(const ModelStates& states, size_t& unpaired);

}  // namespace reloom::deepspeed
