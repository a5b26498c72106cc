#pragma once

#include "models/modules/attention.h"

// Gated DeltaNet, in the layers of linear attention. Each value head keeps a matrix that maps keys
// to values; every token lets it decay, corrects it for its own key and reads it with its query.
namespace reloom {

inline constexpr Size kDeltaKeyHeads("linear_num_key_heads");
inline constexpr Size kDeltaKeyDim("linear_key_head_dim");
inline constexpr Size kDeltaValueHeads("linear_num_value_heads");  // Neighbours share a key head.
inline constexpr Size kDeltaValueDim("linear_value_head_dim");
inline constexpr Size kDeltaConvWidth("linear_conv_kernel_dim");

namespace modules {
const Module& delta_net();
}  // namespace modules

}  // namespace reloom
