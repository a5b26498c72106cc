#include "tensor/piece.h"

namespace reloom {

std::optional<Piece> Piece::clip(const Box& box) const {
  Piece part = *this;
  for (const Axis axis : kAxes) {
    if (along[axis].axis == Along::kNowhere) continue;
    const auto stored = static_cast<size_t>(along[axis].axis);
    const auto steps_to = [&](int64_t position) {
      return ceil_div(std::max<int64_t>(position - origin[stored], 0), along[axis].step);
    };
    const int64_t first = steps_to(box.origin[stored]);
    const int64_t end =
        std::min(steps_to(box.origin[stored] + box.shape[stored]), region[axis].size);
    if (first >= end) return std::nullopt;
    part.region[axis] = {region[axis].begin + first, end - first};
    part.origin[stored] += first * along[axis].step;
  }
  for (size_t stored = 0; stored < origin.size(); ++stored) {
    part.origin[stored] -= box.origin[stored];
    if (part.origin[stored] < 0 || part.origin[stored] >= box.shape[stored]) return std::nullopt;
  }
  return part;
}

std::optional<Piece> Piece::within(const Region& wanted) const {
  Piece part = *this;
  for (const Axis axis : kAxes) {
    part.region[axis] = intersect(region[axis], wanted[axis]);
    if (part.region[axis].size <= 0) return std::nullopt;
    if (along[axis].axis == Along::kNowhere) continue;
    part.origin[static_cast<size_t>(along[axis].axis)] +=
        (part.region[axis].begin - region[axis].begin) * along[axis].step;
  }
  return part;
}

int64_t Piece::offset(const Dims& strides) const {
  int64_t sum = 0;
  for (size_t stored = 0; stored < origin.size(); ++stored) sum += origin[stored] * strides[stored];
  return sum;
}

int64_t Piece::stride(Axis axis, const Dims& strides) const {
  if (along[axis].axis == Along::kNowhere) return 0;
  return checked_mul(strides[static_cast<size_t>(along[axis].axis)], along[axis].step);
}

}  // namespace reloom
