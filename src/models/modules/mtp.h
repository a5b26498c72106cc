#pragma once

#include "models/modules/decoder.h"

// Multi-token prediction: layers that follow the last, and play no part in the logits. Configs name
// them whether or not a checkpoint has them, so only its tensors set these.
namespace reloom {

inline constexpr Count kMtpLayers("num_nextn_predict_layers");
inline constexpr Switch kMtpVocabulary("an embedding and a head in each of those layers");
constexpr int kModulesInMtpLayer = 2;  // A mixer and an MLP.
// In a family with ExpertForm::kApart, whose releases have them either way. Megatron's keys do not
// show which, so the config that travels with them has this key.
inline constexpr Switch kMtpFusedExperts("mtp_fused_experts");

// How many the family has Hugging Face names for.
std::int64_t most_mtp_layers(const Family& family);

// The family's releases have neither, so none are made up for a trainer's save.
inline constexpr Switch kMtpReleasedBare("releases with no embedding or head in those layers");

namespace modules {
const Module& mtp();
}  // namespace modules

}  // namespace reloom
