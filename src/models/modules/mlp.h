#pragma once

#include "models/modules/decoder.h"

// The gated MLP of a dense layer. Experts share its activation and its biases.
namespace reloom {

// g * sigmoid(1.702 g) * (u + 1), with g = min(gate, limit) and u = clamp(up, +-limit), in place of
// silu(gate) * up.
inline constexpr Switch kClamped("clamped SwiGLU");
inline constexpr Positive kSwiGluLimit("swiglu_limit");
inline constexpr Switch kMlpBias("mlp_bias");

// 1 for a layer with experts in its place.
std::string show_dense_layers(const SettingValue& value);
inline constexpr Pattern kMoeLayers("mlp_only_layers", show_dense_layers);

inline bool has_moe_layers(const Settings& s) { return s.any(kMoeLayers, 1); }
inline bool has_dense_layers(const Settings& s) { return s.any(kMoeLayers, 0); }
// A layer of multi-token prediction has experts whatever the last layer has.
inline bool is_moe_layer(const Settings& s, int layer) {
  return layer >= s[kLayers] || s.at(kMoeLayers, layer) == 1;
}

}  // namespace reloom
