#pragma once

#include <string>

#include "models/families/rows.h"

// Nemotron-H's config, as its releases and transformers spell it.
namespace reloom {

// The decoder and its pattern of layers, attention, Mamba and the experts.
ConfigRow nemotron_keys();
std::string beyond_nemotron(const Json& config);
std::vector<Preset> nemotron_presets();

}  // namespace reloom
