#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/arrangement.h"
#include "plan/plan.h"

namespace reloom {

class Runner;

// Every file of an output folder, by its path there.
struct FolderPlan {
  std::vector<PlannedFile> weights;
  std::map<std::string, std::string> small_files;
  std::map<std::string, BlobPtr> copies;
};

// Makes the subfolders that the weights go in.
void make_folders(const FolderPlan& plan, const fs::path& folder);
// All but the weights, in place of any that an earlier try left. It polls the runner, if given.
void write_small_files(const FolderPlan& plan, const fs::path& folder, bool flush,
                       const Runner* runner = nullptr);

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
