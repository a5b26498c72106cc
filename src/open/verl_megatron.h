#pragma once

#include <optional>
#include <vector>

#include "base/file.h"
#include "layouts/megatron/settings.h"

// verl and SkyRL call Megatron's dist_checkpointing themselves, and keep the settings beside it.
namespace reloom {

// Where the config and the tokenizer may be, for the folder of a distributed checkpoint.
std::vector<fs::path> verl_config_folders(const fs::path& folder);

// From transformer_config.json, if there is one.
std::optional<StatedSettings> verl_settings(const fs::path& folder);

// Whether it is verl's, and has only the optimizer and the seeds: the weights were exported.
bool is_verl_state_alone(const fs::path& folder);

}  // namespace reloom
