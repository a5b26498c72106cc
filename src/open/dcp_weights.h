#pragma once

#include <optional>

#include "checkpoint/checkpoint.h"

// Telling a model's tensors from a trainer's in torch's distributed checkpoint. What is left out is
// counted in the checkpoint, and the rest gets the model's own names, or torchtitan's.
namespace reloom {

// By the name of the model's final norm. Empty if no key is the model's.
std::optional<Container> read_dcp_of_family(const fs::path& folder, const Model& model,
                                            Checkpoint& checkpoint);

// By how the saved dicts were nested.
Container read_dcp_of_carried(const fs::path& folder, Checkpoint& checkpoint);

bool has_megatron_keys(const fs::path& folder);
// Those of a trainer's whole state dict, as in fsdp_dtensor, and not of torch_dist.
bool has_megatron_modules(const fs::path& folder);

}  // namespace reloom
