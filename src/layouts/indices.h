#pragma once

#include "layouts/layout.h"

namespace reloom {

constexpr bool is_index_dtype(DType dtype) { return dtype == DType::kI32 || dtype == DType::kI64; }

// Whether it holds a family's indices, such as a table of experts.
inline bool holds_indices(const Model& model, const StoredTensor& tensor) {
  const size_t first = tensor.pieces.empty() ? Piece::kPadding : tensor.pieces.front().parameter;
  return first != Piece::kPadding && model[first].use == Use::kIndices;
}

// Whether a live model may hold the tensor in that dtype.
inline bool can_hold(const Model& model, const StoredTensor& tensor, DType dtype) {
  return holds_indices(model, tensor) ? is_index_dtype(dtype) : is_weight_dtype(dtype);
}

}  // namespace reloom
