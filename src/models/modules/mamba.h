#pragma once

#include "models/modules/attention.h"

// Mamba-2: a causal convolution of x, B and C, a state for each head that decays at every token,
// and a norm gated by z.
namespace reloom {

inline constexpr Size kMambaHeads("mamba_num_heads");
inline constexpr Size kMambaHeadDim("mamba_head_dim");
inline constexpr Size kMambaState("ssm_state_size");
// The heads of a group share B and C, and are normed together.
inline constexpr Size kMambaGroups("n_groups");
inline constexpr Size kMambaTaps("conv_kernel");
inline constexpr Switch kMambaConvBias("use_conv_bias");
inline constexpr Switch kMambaBias("use_bias");  // Of both projections.
// The time step is clamped to these. An upper limit of 0 is none.
inline constexpr Real kShortestStep("time_step_limit[0]");
inline constexpr Real kLongestStep("time_step_limit[1]");

inline bool has_mamba_layers(const Settings& s) { return s.any(kLayerTypes, kMamba); }

namespace modules {
const Module& mamba();
}  // namespace modules

}  // namespace reloom
