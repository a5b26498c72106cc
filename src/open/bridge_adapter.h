#pragma once

#include <optional>

#include "adapters/fitted_adapter.h"

// The torch_dist checkpoints that Megatron-Bridge saves while it trains an adapter, and SkyRL's
// files of the same tensors.
namespace reloom {

// Both take an iteration, or a run or a step that leads to one.
bool holds_bridge_adapter(const fs::path& path);
std::optional<FittedAdapter> read_bridge_adapter(const Checkpoint& base, const fs::path& path);

// Throws if a Megatron checkpoint with these tensors is an adapter, and says what to run.
void refuse_bridge_adapter(const fs::path& folder, const Container& tensors);

}  // namespace reloom
