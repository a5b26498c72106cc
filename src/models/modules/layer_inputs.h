#pragma once

#include "models/modules/decoder.h"

// What ends a layer of Gemma 4. It may take in a second, small embedding of the token, which is the
// layer's own, through a gate. Then the whole stream is multiplied by a number.
namespace reloom {

inline constexpr Count kLayerInputWidth("hidden_size_per_layer_input");  // 0: there are none.
inline constexpr Size kLayerInputVocab("vocab_size_per_layer_input");

inline bool has_layer_inputs(const Settings& s) { return s[kLayerInputWidth] > 0; }

namespace modules {
const Module& layer_embeddings();  // For all layers, side by side.
const Module& layer_inputs();
}  // namespace modules

}  // namespace reloom
