#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "reloom/reloom.h"

namespace reloom::cli {

// Opens one of two checkpoints to compare. `options.config` is for a Megatron checkpoint, or one
// that does not open without it: given to a side with its own config, it could hide a difference.
Weights open_to_compare(const std::filesystem::path& path, const OpenOptions& options);

// One line for each parameter and cause, whatever the number of layers, such as
// "experts.down, layers 0-23: changed (layer 0: <its detail>)".
std::vector<std::string> summarise(std::span<const Finding> findings);

}  // namespace reloom::cli
