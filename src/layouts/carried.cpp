#include "layouts/carried.h"

#include <utility>

namespace reloom {

StoredTensor carried_tensor(const Model& model, size_t parameter, std::string name) {
  const Parameter& own = model[parameter];
  StoredTensor tensor{.name = std::move(name), .shape = {}, .pieces = {}};
  Piece piece{.parameter = parameter, .region = own.whole(), .origin = {}, .along = {}};
  const bool has_columns = own.shape.size() > 1 && own.values() > 0;
  for (const Axis axis : kAxes) {
    if ((axis == kExpert && own.size[kExpert] == 1) || (axis == kColumn && !has_columns)) continue;
    piece.along[axis].axis = static_cast<int>(tensor.shape.size());
    piece.origin.push_back(0);
    tensor.shape.push_back(own.size[axis]);
  }
  tensor.pieces.push_back(piece);
  if (tensor.shape != own.shape) tensor.declared = own.shape;
  return tensor;
}

Layout carried_layout(const Model& model) {
  Layout layout;
  layout.reserve(model.parameters().size());
  for (const Parameter& parameter : model.parameters()) {
    layout.push_back(carried_tensor(model, layout.size(), parameter.name));
  }
  return layout;
}

}  // namespace reloom
