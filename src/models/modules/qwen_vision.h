#pragma once

#include <array>
#include <string>
#include <string_view>

#include "models/modules/decoder.h"

// The vision tower of Qwen3-VL and Qwen3.5: a transformer over patches, and a merger that makes a
// token of each square of them. It plays no part in the logits of text.
namespace reloom {

inline constexpr std::string_view kVitConfig = "vision_config";

// After the dot comes the key in that object. A config that lacks one has the value given here.
inline constexpr Size kVitLayers("vision_config.depth", 27);
inline constexpr Size kVitHidden("vision_config.hidden_size", 1152);
inline constexpr Size kVitMlpWidth("vision_config.intermediate_size", 4304);
inline constexpr Size kVitHeads("vision_config.num_heads", 16);
inline constexpr Size kVitChannels("vision_config.in_channels", 3);
inline constexpr Size kVitPatch("vision_config.patch_size", 16);
inline constexpr Size kVitFrames("vision_config.temporal_patch_size", 2);
inline constexpr Size kVitMerge("vision_config.spatial_merge_size", 2);
inline constexpr Size kVitOutput("vision_config.out_hidden_size", 3584);
inline constexpr Size kVitPositions("vision_config.num_position_embeddings", 2304);
inline constexpr Text kVitActivation("vision_config.hidden_act", "gelu_pytorch_tanh");
inline constexpr Positive kVitTheta("vision_config.rope_parameters.rope_theta", 10000);
// The layers after which a merger of its own feeds an early layer of the language model, as a JSON
// list.
inline constexpr Text kDeepstackLayers("vision_config.deepstack_visual_indexes", "[8,16,24]");

// The tokens that stand for images and videos, and that enclose them.
inline constexpr Count kVitImageToken("image_token_id");
inline constexpr Count kVitVideoToken("video_token_id");
inline constexpr Count kVitStartToken("vision_start_token_id");
inline constexpr Count kVitEndToken("vision_end_token_id");

// transformers' vision_config, which Megatron-Bridge keeps as it is. Reading sets what it states.
void read_vit_config(const Json& vision, bool deepstack, Settings& settings);
void write_vit_config(const Settings& settings, Json& vision);

namespace modules {
const Module& qwen_vision();
const Module& deepstack();
}  // namespace modules

}  // namespace reloom
