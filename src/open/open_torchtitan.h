#pragma once

#include "open/opening.h"

// torchtitan's own models, which have other names than transformers': see docs/saves.md.
namespace reloom {

// By the names of a state dict, which may be wrapped.
bool is_torchtitan_state(const Container& container);

// Sets the checkpoint's source. A model whose names are not known is an error.
void bind_torchtitan(const StatedSettings& config, Container container, const Supplied& supplied,
                     Checkpoint& checkpoint);

}  // namespace reloom
