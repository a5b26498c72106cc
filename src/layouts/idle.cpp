#include "layouts/idle.h"

namespace reloom {

std::optional<Model> with_idle_weights(const Model& model, IdleWeights holder) {
  Settings settings = model.settings();
  if (settings.has(kIdleWeights) || (settings[kSharingLayers] == 0 && !settings[kKeysAsValues])) {
    return std::nullopt;
  }
  settings.set(kIdleWeights, holder);
  return Model(settings);
}

Layout idle_as_padding(Layout layout, const Model& padded, const Model& model, bool written) {
  for (StoredTensor& tensor : layout) {
    for (Piece& piece : tensor.pieces) {
      if (piece.parameter == Piece::kPadding) continue;
      const Parameter& parameter = padded[piece.parameter];
      std::optional<size_t> own = model.find(parameter.name);
      if (!own && written && parameter.local_name() == "attention.v") {
        own = model.find(parameter.layer, "attention.k");
      }
      piece.parameter = own.value_or(Piece::kPadding);
    }
  }
  return layout;
}

}  // namespace reloom
