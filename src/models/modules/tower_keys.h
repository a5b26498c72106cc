#pragma once

#include <string_view>

#include "models/module.h"

// For a tower that Megatron-Bridge builds from transformers' own config. Each of its settings is
// named by its path there, as "vision_config.hidden_size", and is off at transformers' default. One
// whose name has a space is no key.
namespace reloom {

// From a config.json, or from a provider's fields.
void read_keys_by_path(const Json& config, const Module& tower, Settings& settings);
// Only those that would otherwise be read as something else.
void write_keys_by_path(const Settings& settings, const Module& tower, Json& config);

// The config of one part of a model, as run_config.yaml holds it. `type` is within
// transformers.models.
Json part_for_bridge(const Settings& settings, std::string_view part, std::string_view type);

}  // namespace reloom
