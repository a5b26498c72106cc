#pragma once

#include <array>
#include <vector>

#include "tensor/box.h"

// Folding joins neighbouring axes, so each element keeps its row-major index.
namespace reloom {

// A tensor of any rank as experts, rows and columns. It depends on the shape alone. The first of
// three or more axes counts as experts, unless that would make very many or very small matrices.
std::array<int64_t, 3> fold(const Dims& shape);

// A box of a folded shape, and where its elements are among those that it was cut from.
struct FoldedBox {
  Box box;
  int64_t offset = 0;
  Dims strides;
};

// Cuts a box of `declared`, whose elements lie `strides` apart, into boxes of `folded`. One is
// enough unless it holds part of an inner axis, or its elements are in another order. Needing very
// many is an error.
std::vector<FoldedBox> fold_box(const Box& box, const Dims& strides, const Dims& declared,
                                const Dims& folded);

// The box of `declared` with the same elements. It is an error if there is none.
Box unfold_box(const Box& box, const Dims& folded, const Dims& declared);

}  // namespace reloom
