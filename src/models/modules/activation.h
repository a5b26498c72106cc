#pragma once

#include "models/modules/mlp.h"

// For a family whose MLPs and experts are not SwiGLU.
namespace reloom {

inline constexpr std::string_view kTanhGelu = "gelu_pytorch_tanh";
inline constexpr std::string_view kSquaredRelu = "relu2";  // Of `up` alone: there is no gate.
inline constexpr Text kActivation("hidden_act", "silu");

inline bool has_mlp_gate(const Settings& s) { return s[kActivation] != kSquaredRelu; }

namespace modules {
const Module& activation();
}  // namespace modules

}  // namespace reloom
