#pragma once

#include "containers/container.h"
#include "containers/pickle_value.h"

namespace reloom::deepspeed {

// Up to ZeRO-1, a save does not say that it excludes what is frozen, but the `_metadata` of its
// state dict still lists every module. True if one that must have weights has none in `tensors`.
bool has_emptied_module(const pickle::Value& state_dict, const Container& tensors);

}  // namespace reloom::deepspeed
