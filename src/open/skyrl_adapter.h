#pragma once

#include "base/file.h"
#include "containers/container.h"
#include "models/model.h"

// SkyRL's Megatron backend saves Megatron-Bridge's adapters itself, with a file for each rank.
namespace reloom {

bool holds_skyrl_adapter(const fs::path& folder);

// The ranks' tensors as the chunks of a torch_dist checkpoint with keys for each layer.
Container join_skyrl_adapter(const fs::path& folder, const Model& model);

}  // namespace reloom
