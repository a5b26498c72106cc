#pragma once

#include "publish/folder_plan.h"
#include "save/arrangement.h"

namespace reloom {

// Both point into `arrangement`. Tensors of different `owners` never share a file.
FolderPlan plan_safetensors_folder(const Checkpoint& checkpoint, const Arrangement& arrangement,
                                   int64_t max_shard_size, std::span<const int> owners = {});
FolderPlan plan_megatron_folder(const Checkpoint& checkpoint, const Arrangement& arrangement,
                                int64_t max_shard_size);

// The checkpoint's config, with the dtype and quantization that the arrangement's tensors have.
Json output_config(const Checkpoint& checkpoint, const Arrangement& arrangement);

// Adds that config and the checkpoint's companions under `prefix`.
void add_hf_files(const Checkpoint& checkpoint, const Arrangement& arrangement,
                  const std::string& prefix, FolderPlan& plan);

}  // namespace reloom
