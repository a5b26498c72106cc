#pragma once

#include <filesystem>
#include <string>

#include "cli/subcommand.h"

namespace reloom::cli {

// Opens one of two checkpoints to compare. `options.config` is for a Megatron checkpoint, or one
// that does not open without it: given to a side with its own config, it could hide a difference.
Weights open_to_compare(const std::filesystem::path& path, const OpenOptions& options);

// The same, with the command's options. Prints the side's notes.
Weights open_side(const std::string& path, const Common& common, bool tolerant);

}  // namespace reloom::cli
