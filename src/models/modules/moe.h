#pragma once

#include "models/modules/mlp.h"

// A router and its experts.
namespace reloom {

inline constexpr Size kExperts("num_experts");
inline constexpr Size kExpertWidth("moe_intermediate_size");
inline constexpr Size kExpertsPerToken("num_experts_per_tok");
inline constexpr Switch kNormalizeTopK("norm_topk_prob");  // The chosen experts' weights sum to 1.
inline constexpr Switch kRouterBias("router bias");
inline constexpr Switch kF32Router("router in f32");  // As its makers or transformers hold it.
inline constexpr Switch kUnbiasedExperts("routed experts without kMlpBias");
// Under "sigmoid", experts are weighed by a sigmoid each, and chosen by that plus a correction.
inline constexpr Text kScoring("scoring_func", "softmax");
inline constexpr Positive kRoutedScale("routed_scaling_factor", 1);  // Multiplies those weights.
// A token chooses within its best groups, which are ranked by the sum of their two best experts.
inline constexpr Size kExpertGroups("n_group", 1);
inline constexpr Size kGroupsPerToken("topk_group", 1);
// Of the expert that every token visits as well. 0: none.
inline constexpr Count kSharedWidth("shared_expert_intermediate_size");

// Or one that scores by kRootSoftplus, and is otherwise the same.
inline bool has_sigmoid_router(const Settings& s) {
  return has_moe_layers(s) && s[kScoring] != "softmax";
}

namespace modules {
const Module& moe();
}  // namespace modules

}  // namespace reloom
