#pragma once

#include "models/settings.h"

// The embedding, the layers, the final norm and the head.
namespace reloom {

inline constexpr Size kLayers("num_hidden_layers");
inline constexpr Size kHidden("hidden_size");
inline constexpr Size kDenseWidth("intermediate_size");
inline constexpr Size kMaxPositions("max_position_embeddings");
inline constexpr Size kVocab("vocab_size");
inline constexpr Switch kTied("tie_word_embeddings");
inline constexpr Real kNormEps("rms_norm_eps");

// Refuses a number of layers that no model has, before anything is sized by it.
std::int64_t checked_layer_count(std::int64_t layers);

// Throws if the layers have too many of these in all.
void check_total(const Settings& settings, std::int64_t in_each, std::string_view what);

// The same value for every layer.
PerLayer in_every_layer(const Settings& settings, std::int64_t value);

}  // namespace reloom
