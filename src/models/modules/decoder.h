#pragma once

#include "models/settings.h"

// The embedding, the layers, the final norm and the head.
namespace reloom {

struct Module;

inline constexpr Size kLayers("num_hidden_layers");
inline constexpr Size kHidden("hidden_size");
inline constexpr Size kDenseWidth("intermediate_size");
inline constexpr Size kMaxPositions("max_position_embeddings");
inline constexpr Size kVocab("vocab_size");
inline constexpr Switch kTied("tie_word_embeddings");
inline constexpr Real kNormEps("rms_norm_eps");
// The tensors set this, in a checkpoint of a multimodal model that has none of its towers.
inline constexpr Switch kTextAlone("the language model alone");
// And this, if a tower lacks just what no rank of Megatron's holds.
inline constexpr Switch kTrainedAlone("only what Megatron trains of a tower");

// The rest have their rows in modules of their own, which only some families have.
inline constexpr Switch kCentredNorms("zero-centred norms");
inline constexpr Positive kEmbeddingScale("embedding_multiplier", 1);
inline constexpr Positive kResidualScale("residual_multiplier", 1);  // Of each step's output.
inline constexpr Positive kLogitsDivisor("logits_scaling", 1);
inline constexpr Real kLogitCap("final_logit_softcapping");  // cap * tanh(logit / cap), unless 0.

// Refuses a number of layers that no model has, before anything is sized by it.
std::int64_t checked_layer_count(std::int64_t layers);

// Throws if the layers have too many of these in all.
void check_total(const Settings& settings, std::int64_t in_each, std::string_view what);

// The same value for every layer.
PerLayer in_every_layer(const Settings& settings, std::int64_t value);

namespace modules {
const Module& decoder();
}  // namespace modules

}  // namespace reloom
