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

// A tower rotates along an image's two axes. Any other rope_type is kept as unknown maths.
inline constexpr std::string_view kTowerRope = "vision_config.rope_type";
void read_tower_rope_type(const Json& config, Settings& settings);

}  // namespace reloom
