#pragma once

#include <array>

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
inline constexpr Positive kScoreScale("attention_multiplier");  // Unstated: 1 / sqrt(head_dim).

enum LayerType : std::uint8_t {
  kFullAttention,
  kSlidingAttention,
  kLinearAttention,
  kMamba,
  kNoMixer
};
// As a config's `layer_types` names each.
inline constexpr std::array<std::string_view, 5> kLayerTypeNames = {
    "full_attention", "sliding_attention", "linear_attention", "mamba", "mlp"};
std::string show_layer_types(const SettingValue& value);
inline constexpr Pattern kLayerTypes("layer_types", show_layer_types);
inline constexpr Size kWindow("sliding_window");  // Keys that a token sees, its own included.

// A layer of multi-token prediction has full attention.
inline bool has_attention(const Settings& s, int layer) {
  return s.at(kLayerTypes, layer) <= kSlidingAttention;
}
inline bool has_sliding_layers(const Settings& s) { return s.any(kLayerTypes, kSlidingAttention); }

// Refuses a Megatron `softmax_scale` other than the usual one for heads of this size.
void refuse_other_softmax_scale(const Json& fields, std::int64_t head_dim);

namespace modules {
const Module& attention();
}  // namespace modules

}  // namespace reloom
