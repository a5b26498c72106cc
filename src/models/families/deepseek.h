#pragma once

#include <optional>
#include <string_view>

#include "models/families/rows.h"

// Rows of the families that descend from DeepSeek-V3.
namespace reloom::family {

Family deepseek_v3();

// Sizes for presets: the releases' of 61 layers, and the tiny ones'.
extern const std::string_view kReleasedLatent;
extern const std::string_view kTinyLatent;

// The decoder's keys, latent attention's and RoPE's. `pairs` is the row of rope_interleave.
ConfigRow latent_keys(const ConfigRow& pairs);
// A sigmoid router, with experts after `first_k_dense_replace` layers. Keys that have one value are
// `written` for the code that looks for them.
ConfigRow expert_keys(bool written,
                      std::string_view count_keys = "n_routed_experts num_local_experts");

// A list under `name`, of one of `words` for each layer, as the words' numbers. Entries past the
// last layer are ignored, as in transformers. Empty if the config has no such list.
std::optional<PerLayer> read_layer_words(const Json& config, std::string_view name,
                                         std::string_view words, const Settings& settings);
Json layer_words(const PerLayer& pattern, std::string_view words);

}  // namespace reloom::family
