#pragma once

#include "models/module.h"
#include "models/modules/moe.h"

// In some layers a table gives each token's experts. The router only weighs them, so it has no
// correction. The scores and the clamp below come with it.
namespace reloom {

std::string show_hashed_layers(const SettingValue& value);
inline constexpr Pattern kHashedLayers("layers with a table of experts", show_hashed_layers);
// How many of the first layers are those, which is all that the releases and Megatron can say.
inline constexpr Count kFirstHashed("num_hash_layers");

// A `scoring_func` that stands where a sigmoid would.
inline constexpr std::string_view kRootSoftplus = "sqrtsoftplus";
// In every MLP, the gate is clamped from above and `up` on both sides before SwiGLU. 0: neither.
inline constexpr Positive kSiluLimit("swiglu_limit before SiLU");

inline bool is_hashed_layer(const Settings& s, int layer) {
  return s.at(kHashedLayers, layer) == 1;
}
// Sets both.
void set_hashed_layers(Settings& settings, const PerLayer& hashed);
PerLayer first_layers(const Settings& settings, std::int64_t count);

namespace modules {
const Module& hash_router();
}  // namespace modules

}  // namespace reloom
