#pragma once

#include <span>

#include "checkpoint/checkpoint.h"

namespace reloom {

// The key of Checkpoint::details that a patched checkpoint has.
constexpr const char* kPatchesDetail = "patches";

// Makes it the checkpoint that the last patch was made to, computed as it is read.
void apply_patches(std::span<const fs::path> files, Checkpoint& checkpoint);

}  // namespace reloom
