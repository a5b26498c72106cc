#pragma once

#include "models/modules/decoder.h"
#include "models/place.h"

// SigLIP's vision tower, and the projector that hands its output to Gemma 3.
namespace reloom {

// SigLIP's own pooling head. Gemma 3 never uses it, and no release has it.
inline constexpr Switch kSiglipHead("vision_config.vision_use_head", 1);

// Under the tower's own root, as saved or as transformers holds them.
Places siglip_names(bool in_memory);

namespace modules {
const Module& siglip();
}  // namespace modules

}  // namespace reloom
