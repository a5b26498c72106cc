#pragma once

#include <cstdint>

#include "models/megatron_flavor.h"

namespace reloom {

enum class LayerKeys : std::uint8_t {
  kStacked,    // One tensor holds every layer.
  kPerLayer,   // The layer's number is in the key.
  kUndoubled,  // The same, for a family whose usual keys give each module a layer of its own.
  kSingleton,  // So is the expert's, and gate and up are apart. Read only.
};

}  // namespace reloom
