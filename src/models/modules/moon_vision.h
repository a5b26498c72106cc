#pragma once

#include "models/module.h"
#include "models/modules/decoder.h"

// MoonViT, Kimi's vision tower, and the projector that merges its patches into tokens.
namespace reloom {

inline constexpr Size kMoonLayers("vision_config.vt_num_hidden_layers");
inline constexpr Size kMoonHidden("vision_config.vt_hidden_size");
inline constexpr Size kMoonWidth("vision_config.vt_intermediate_size");
inline constexpr Size kMoonHeads("vision_config.vt_num_attention_heads");
inline constexpr Size kMoonPatch("vision_config.patch_size");
// Of the grid of learned positions, and of the fixed ones for a video's frames.
inline constexpr Size kMoonRows("vision_config.init_pos_emb_height");
inline constexpr Size kMoonColumns("vision_config.init_pos_emb_width");
inline constexpr Size kMoonFrames("vision_config.init_pos_emb_time");
// Of the patches that make a token.
inline constexpr Size kMergedRows("vision_config.merge_kernel_size[0]");
inline constexpr Size kMergedColumns("vision_config.merge_kernel_size[1]");
inline constexpr Text kMoonActivation("vision_config.hidden_act", "gelu_pytorch_tanh");
// Only transformers reads it. The release's own code has this value.
inline constexpr Positive kMoonTheta("vision_config.rope_parameters.rope_theta", 10000);
inline constexpr Real kProjectorEps("vision_config.projector_ln_eps", 1e-5);

// Megatron-Bridge builds both from the release's own code, so they have the release's names there.
Places moon_vision_names();

namespace modules {
const Module& moon_vision();
}  // namespace modules

}  // namespace reloom
