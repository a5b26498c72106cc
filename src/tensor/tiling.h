#pragma once

#include <optional>
#include <span>

#include "tensor/box.h"

namespace reloom {

// Evenly spaced positions: along each axis, `count` of them, `step` apart.
struct Lattice {
  Dims origin;
  Dims count;
  Dims step;
};

struct TilingFault {
  Dims position;
  int64_t times = 0;  // How often the position is covered: 0, or more than once.
};

// The first position that the lattices do not cover exactly once, in O(n log n) for n lattices.
// Each must lie inside `shape`.
std::optional<TilingFault> find_tiling_fault(const Dims& shape, std::span<const Lattice> lattices);

}  // namespace reloom
