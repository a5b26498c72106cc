#pragma once

#include "models/modules/decoder.h"
#include "models/place.h"

// Gemma 4's vision and audio towers. Their linear layers may clip what goes in and what comes out,
// each to two bounds, which are infinite where there is none.
namespace reloom {

inline constexpr Switch kHasVisionTower("a vision tower");
inline constexpr Switch kHasAudioTower("an audio tower");

// Megatron-Bridge holds transformers' own towers, so their Megatron rows are Hugging Face's too.
namespace modules {
const Module& clipped_vision();
const Module& clipped_audio();
}  // namespace modules

}  // namespace reloom
