#pragma once

#include <optional>

#include "adapters/fitted_adapter.h"
#include "open/saved_model.h"

// The torch_dist checkpoints that Megatron-Bridge saves while it trains an adapter, and SkyRL's
// files of the same tensors.
namespace reloom {

// It reads the checkpoint's index.
bool is_bridge_adapter(const SavedModel& saved);

// From an iteration, or a run or a step that leads to one.
std::optional<FittedAdapter> read_bridge_adapter(const Checkpoint& base, const fs::path& path);

// Throws if a Megatron checkpoint with these tensors is an adapter, and says what to run.
void refuse_bridge_adapter(const fs::path& folder, const Container& tensors);

}  // namespace reloom
