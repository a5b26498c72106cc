#pragma once

#include <string_view>

// The values of Finding::cause. Programs match on them, so they never change.
namespace reloom::cause {

// Faults of arrangement, which repair undoes.
constexpr std::string_view kTransposed = "transposed";
constexpr std::string_view kGateUpSwapped = "gate_up_swapped";
constexpr std::string_view kGateUpInterleave = "gate_up_interleave";
constexpr std::string_view kQkvOrder = "qkv_order";
constexpr std::string_view kSectionOrder = "section_order";
constexpr std::string_view kNormOffByOne = "norm_off_by_one";
constexpr std::string_view kExpertsPermuted = "experts_permuted";
constexpr std::string_view kNibbleOrder = "nibble_order";
constexpr std::string_view kPackingOrder = "packing_order";

// Faults of quantized tensors. Repair undoes those that lost nothing.
constexpr std::string_view kScaleLost = "scale_lost";
constexpr std::string_view kScaleInverted = "scale_inverted";
constexpr std::string_view kScalesUnshared = "scales_unshared";
constexpr std::string_view kBadScale = "bad_scale";
constexpr std::string_view kZeroPoint = "zero_point";

constexpr std::string_view kScaled = "scaled";
constexpr std::string_view kRounded = "rounded";
constexpr std::string_view kMissing = "missing";
constexpr std::string_view kNonFinite = "non_finite";
constexpr std::string_view kOutOfRange = "out_of_range";
constexpr std::string_view kUnrelated = "unrelated";
constexpr std::string_view kExpertsCopied = "experts_copied";
// Copies that are no sign of a fault, as when both sides have the same ones.
constexpr std::string_view kExpertsAlike = "experts_alike";
constexpr std::string_view kAllZero = "all_zero";
constexpr std::string_view kConfig = "config";
constexpr std::string_view kChanged = "changed";
// Only one side has multi-token prediction layers, and the other was trained without them.
constexpr std::string_view kSetAside = "set_aside";

}  // namespace reloom::cause
