#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "models/architecture.h"

namespace reloom {

// Facts are the vocabulary in which a trainer's settings and a config meet: a flat JSON object that
// holds only what its source states. Keys are config.json's wherever it has one, since that is
// where a user can supply them.
namespace fact {
inline constexpr const char* kLayers = "num_hidden_layers";
inline constexpr const char* kVocab = "vocab_size";
inline constexpr const char* kPaddedVocab = "padded_vocab_size";
inline constexpr const char* kVocabMultiple = "make_vocab_size_divisible_by";
inline constexpr const char* kLatentEps = "attention_latent_norm_epsilon";
inline constexpr const char* kMaxPositions = "max_position_embeddings";
inline constexpr const char* kMoeLayers = "the pattern of MoE layers";          // 0 or 1 a layer.
inline constexpr const char* kSlidingLayers = "the pattern of sliding layers";  // Likewise.
inline constexpr const char* kQkvBias = "the bias of q, k and v";
inline constexpr const char* kOutputBias = "the bias of attention's output";
inline constexpr const char* kRouterBias = "the router's bias";
inline constexpr const char* kQkNorm = "the norm of q and k";
inline constexpr const char* kSinks = "the attention sinks";
inline constexpr const char* kClamped = "the clamped activation";
inline constexpr const char* kUnrotated = "the unrotated part of a head";
inline constexpr const char* kLatent = "latent attention";
inline constexpr const char* kSigmoid = "the sigmoid router";
inline constexpr const char* kSharedWidth = "the width of the shared experts";
// Latent attention's YaRN has these two in place of an attention factor.
inline constexpr const char* kMscale = "rope_scaling.mscale";
inline constexpr const char* kMscaleAllDim = "rope_scaling.mscale_all_dim";
inline constexpr std::string_view kRopeScaling = "rope_scaling.";
inline constexpr const char* kRopeType = "rope_scaling.rope_type";
inline constexpr const char* kRopeFactor = "rope_scaling.factor";
inline constexpr const char* kRopePositions = "rope_scaling.original_max_position_embeddings";
inline constexpr const char* kAttentionFactor = "rope_scaling.attention_factor";
inline constexpr const char* kUsualAttentionFactor = "1 + 0.1 ln factor";
}  // namespace fact

Json facts_of(const Architecture& architecture);

// What a config with no model_type names. `layers` is the trainer's count, if it has one.
Json facts_of_partial_config(const Json& config, std::optional<std::int64_t> layers);

// The names of the facts that decide the parameters and logits of a model like this one.
std::vector<std::string> deciding_facts(const Json& facts);

// Every deciding fact must be there. The family is left empty.
Architecture architecture_of(const Json& facts);

// Reals may differ by a rounding to fp32.
bool same_fact(const Json& first, const Json& second);

// Refuses a number of layers that no model has, before anything is sized by it.
std::int64_t checked_layer_count(std::int64_t layers);

// 1 for each layer that has the trait and 0 for the others, as Megatron lists them.
std::vector<int> layer_pattern(const Architecture& architecture, bool LayerRole::*trait);

// What Megatron's YaRN multiplies cos and sin by. Unlike transformers, it honours a zero.
double megatron_yarn_magnitude(double factor, std::optional<double> mscale,
                               std::optional<double> mscale_all_dim);

// The mscale that, with the model's own mscale_all_dim, gives its magnitude in Megatron.
double megatron_mscale(const Rope& rope);

// The value of fact::kAttentionFactor.
Json attention_factor_fact(double factor, double magnitude);

}  // namespace reloom
