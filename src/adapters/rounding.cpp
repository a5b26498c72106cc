#include "adapters/rounding.h"

namespace reloom {

Roundings roundings_of(const Model& model, std::span<const OutputTensor> tensors) {
  Roundings roundings(model.parameters().size());
  for (const OutputTensor& tensor : tensors) {
    // Planes that are copied round nothing.
    if (tensor.plane != kValues && !tensor.encodes) continue;
    const Format format =
        tensor.plane == kValues ? Format{tensor.dtype} : Format{.codec = tensor.stored->codec};
    for (const Piece& piece : tensor.stored->pieces) {
      if (piece.parameter != Piece::kPadding) roundings[piece.parameter] = format;
    }
  }
  return roundings;
}

}  // namespace reloom
