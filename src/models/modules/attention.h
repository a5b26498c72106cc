#pragma once

#include "models/modules/decoder.h"

// Grouped attention. Latent attention shares the first three settings.
namespace reloom {

inline constexpr Size kHeads("num_attention_heads");
inline constexpr Switch kQkvBias("attention_bias");
inline constexpr Switch kOutputBias("attention output bias");

inline constexpr Size kKvHeads("num_key_value_heads");
inline constexpr Size kHeadDim("head_dim");
inline constexpr Switch kQkNorm("query and key norms");
inline constexpr Switch kWideQkNorm("norms across all heads");  // Otherwise each head is normed.
inline constexpr Switch kSinks("attention sinks");

enum LayerType : std::uint8_t { kFullAttention, kSlidingAttention };
std::string show_layer_types(const SettingValue& value);
inline constexpr Pattern kLayerTypes("layer_types", show_layer_types);
inline constexpr Size kWindow("sliding_window");  // Keys that a token sees, its own included.

inline bool has_sliding_layers(const Settings& s) { return s.any(kLayerTypes, kSlidingAttention); }

// Refuses a Megatron `softmax_scale` other than the usual one for heads of this size.
void refuse_other_softmax_scale(const Json& fields, std::int64_t head_dim);

}  // namespace reloom
