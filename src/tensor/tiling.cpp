#include "tensor/tiling.h"

#include <numeric>
#include <utility>
#include <vector>

namespace reloom {
namespace {

// Write a set of positions as a polynomial, with a variable for each axis and a term for each
// position. Multiplied by (1 - x^period) for every axis, where the period is a multiple of each
// step, a lattice keeps only a few terms, at its corners. The lattices tile the shape exactly if
// their corners cancel the shape's. Otherwise the lowest term left is the first wrong position.
class Corners {
 public:
  Corners(const Dims& shape, const Dims& period) : period_(period), radix_(shape) {
    for (size_t axis = 0; axis < shape.size(); ++axis) radix_[axis] += period[axis];
    strides_ = row_major_strides(radix_);
  }

  void add(const Lattice& lattice, int64_t sign, size_t axis = 0, int64_t index = 0) {
    if (axis == period_.size()) {
      terms_.emplace_back(index, sign);
      return;
    }
    const int64_t step = lattice.step[axis];
    for (int64_t shift = 0; shift < period_[axis]; shift += step) {
      const int64_t first = index + (lattice.origin[axis] + shift) * strides_[axis];
      add(lattice, sign, axis + 1, first);
      add(lattice, -sign, axis + 1, first + lattice.count[axis] * step * strides_[axis]);
    }
  }

  std::optional<TilingFault> lowest_term() {
    std::ranges::sort(terms_);
    int64_t sum = 0;
    for (size_t i = 0; i < terms_.size(); ++i) {
      sum += terms_[i].second;
      if (sum == 0 || (i + 1 < terms_.size() && terms_[i + 1].first == terms_[i].first)) continue;
      TilingFault fault{radix_, sum + 1};
      for (size_t axis = 0; axis < radix_.size(); ++axis) {
        fault.position[axis] = terms_[i].first / strides_[axis] % radix_[axis];
      }
      return fault;
    }
    return std::nullopt;
  }

 private:
  Dims period_;
  Dims radix_;
  Dims strides_;
  std::vector<std::pair<int64_t, int64_t>> terms_;
};

}  // namespace

std::optional<TilingFault> find_tiling_fault(const Dims& shape, std::span<const Lattice> lattices) {
  if (lattices.size() == 1 && lattices.front().count == shape) return std::nullopt;
  Dims ones = shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) ones[axis] = 1;
  Dims period = ones;
  for (const Lattice& lattice : lattices) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      period[axis] = std::lcm(period[axis], lattice.step[axis]);
    }
  }
  Corners corners(shape, period);
  corners.add({Dims::zeros(shape.size()), shape, ones}, -1);
  for (const Lattice& lattice : lattices) corners.add(lattice, 1);
  return corners.lowest_term();
}

}  // namespace reloom
