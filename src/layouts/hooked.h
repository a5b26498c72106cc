#pragma once

#include <string_view>

#include "base/json_fwd.h"
#include "layouts/layout.h"

namespace reloom {

// The state dict and config of HookedTransformer, in TransformerLens 3.

// HookedTransformer has biases that a model may lack. Their tensors are all padding.
// Without `grouped`, keys and values have the names of its ungrouped attention class.
Layout hooked_layout(const Model& model, bool grouped = true);

inline bool is_all_padding(const StoredTensor& tensor) {
  return std::ranges::all_of(tensor.pieces,
                             [](const Piece& piece) { return piece.parameter == Piece::kPadding; });
}

// The rule under which a tensor that is no weight is left out, or nothing.
std::string_view hooked_set_aside_rule(std::string_view name);

bool is_hooked_config(const Json& config);
// A model that HookedTransformer cannot compute is an error.
Json hooked_config(const Model& model);
// Throws unless HookedTransformer computes that model under `config`. `other` names where the
// model came from.
void check_hooked_config(const Json& config, const Model& model, std::string_view other);

}  // namespace reloom
