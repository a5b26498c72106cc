#pragma once

#include <optional>

#include "adapters/fitted_adapter.h"

// The state dict of a model inside PEFT's wrapper, as verl and SkyRL save a LoRA run: the frozen
// weights and the factors together, with the adapter's settings in a file beside them.
namespace reloom {

// If the checkpoint's container is one, leaves the frozen model in it, under its own names.
void keep_frozen_model(Container& container, Checkpoint& checkpoint);

// Whether that was done, so that the checkpoint is not yet the trained model.
bool awaits_own_adapter(const Checkpoint& checkpoint);

// Whether `path` is such a save or its run, by the files that it has.
bool holds_state_adapter(const fs::path& path);

// The adapter in such a save, from its folder or its run's.
std::optional<FittedAdapter> read_state_adapter(const Checkpoint& base, const fs::path& path);

}  // namespace reloom
