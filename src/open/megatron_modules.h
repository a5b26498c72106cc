#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "containers/dcp.h"
#include "layouts/megatron/modules.h"
#include "layouts/megatron/settings.h"

// Megatron's formats fsdp_dtensor and torch_dcp: the trainer's state dict as a plain distributed
// checkpoint. See docs/saves.md.
namespace reloom {

constexpr std::string_view kArgsKey = "args";

// The model's tensors, under its modules' names, and Megatron-LM's args among the objects. The rest
// is counted in the checkpoint.
DcpCheckpoint read_megatron_modules(const fs::path& folder, Checkpoint& checkpoint);

// Joins the tensors that were saved in sections, and gives their names.
std::set<std::string, std::less<>> join_sections(const Family& family, Container& tensors);

// Throws for pipeline stages, which would save their layers under the same names.
TensorRanks stated_tensor_ranks(std::span<const StatedSettings> trainer);

}  // namespace reloom
