#pragma once

#include "models/modules/decoder.h"

// The gated MLP of a dense layer. Experts share its activation and its biases.
namespace reloom {

// g * sigmoid(1.702 g) * (u + 1), with g = min(gate, limit) and u = clamp(up, +-limit), in place of
// silu(gate) * up.
inline constexpr Switch kClamped("clamped SwiGLU");
inline constexpr Positive kSwiGluLimit("swiglu_limit");
inline constexpr Switch kMlpBias("mlp_bias");

// Multi-token prediction has a dense MLP, and sliding attention.
inline constexpr Switch kLightMtp("light multi-token prediction");

enum MlpType : std::uint8_t { kDenseMlp, kExpertMlp, kNoMlp };
std::string show_dense_layers(const SettingValue& value);
inline constexpr Pattern kMoeLayers("mlp_only_layers", show_dense_layers);

inline bool has_moe_layers(const Settings& s) { return s.any(kMoeLayers, kExpertMlp); }
inline bool has_dense_layers(const Settings& s) { return s.any(kMoeLayers, kDenseMlp); }
// A layer of multi-token prediction has experts if the config has, whatever the last layer has.
bool is_moe_layer(const Settings& s, int layer);
bool is_dense_layer(const Settings& s, int layer);

namespace modules {
const Module& mlp();
}  // namespace modules

}  // namespace reloom
