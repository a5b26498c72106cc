#pragma once

#include <string>
#include <vector>

#include "open/saves.h"

// Whole state dicts that torch.save wrote: see docs/saves.md.
namespace reloom {

// transformers' pytorch_model.bin, whole or in shards, and accelerate's pytorch_model_fsdp.bin.
extern const SaveForm kTorchBinForm;

// False also where only an index or Git LFS pointers were fetched.
bool has_fetched_bin(const fs::path& folder);

// As far as they are at hand: an index gives them without its shards.
std::vector<std::string> names_in_bin(const fs::path& folder);

// Whether read_torch_save is the one to take this file, or to say what is wrong with it.
bool is_torch_save(const fs::path& file);

// The model in a file that the user named, which may be the index of shards.
Container read_torch_save(const fs::path& file, Checkpoint& checkpoint);

}  // namespace reloom
