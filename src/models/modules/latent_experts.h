#pragma once

#include "models/modules/moe.h"

// The routed experts work in a narrower space, between two projections that they share. The router
// and the shared expert see the whole input.
namespace reloom {

inline constexpr Count kExpertLatent("moe_latent_size");  // 0: none.

namespace modules {
const Module& latent_experts();
}  // namespace modules

}  // namespace reloom
