#pragma once

#include <cstdint>

namespace reloom {

// Who will load the checkpoint.
enum class MegatronFlavor : std::uint8_t { kMegatron, kSlime, kBridge };

}  // namespace reloom
