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

// The rest have their rows in modules that only some families have. An unstated size is the usual.
inline constexpr Size kFullKvHeads("num_global_key_value_heads");
inline constexpr Size kFullHeadDim("global_head_dim");
inline constexpr Size kSlidingKvHeads("swa_num_key_value_heads");
inline constexpr Size kValueWidth("v_head_dim of grouped attention");
inline constexpr Positive kValueScale("attention_value_scale", 1);
inline constexpr Switch kValueNorm("a norm of the values");  // Of each head, with no weight.
inline constexpr Switch kSlidingSinks("attention sinks in sliding layers");
// The window leaves out the token itself, in transformers alone.
inline constexpr Switch kWindowBesideSelf("sliding_window_size");
// In full layers, the keys before their norm are the values too.
inline constexpr Switch kKeysAsValues("attention_k_eq_v");
// So many last layers use the keys and values of the last before them that is of their type.
inline constexpr Count kSharingLayers("num_kv_shared_layers");
inline constexpr Switch kDoubleWide("use_double_wide_mlp");  // In those layers.
// Whose unused weights for those two are parameters too. Only layouts/idle.h sets it.
enum IdleWeights : std::uint8_t { kNoIdleWeights, kIdleInReleases, kIdleInMegatron };
inline constexpr Count kIdleWeights("idle weights");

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
bool slides(const Settings& s, int layer);
inline bool shares_keys(const Settings& s, int layer) {
  return layer < s[kLayers] && layer >= s[kLayers] - s[kSharingLayers];
}
std::int64_t kv_heads_in(const Settings& s, int layer);
std::int64_t head_dim_in(const Settings& s, int layer);

// Refuses a Megatron `softmax_scale` other than the usual one for heads of this size.
void refuse_other_softmax_scale(const Json& fields, std::int64_t head_dim);

namespace modules {
const Module& attention();
}  // namespace modules

}  // namespace reloom
