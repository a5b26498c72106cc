#pragma once

#include <cstdint>

namespace reloom {

// Who will load the checkpoint.
enum class MegatronFlavor : std::uint8_t { kMegatron, kSlime, kBridge };

enum class LayerKeys : std::uint8_t {
  kStacked,    // One tensor holds every layer.
  kPerLayer,   // The layer's number is in the key.
  kSingleton,  // So is the expert's, and gate and up are apart. Read only.
};

}  // namespace reloom
