#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "tensor/box.h"

namespace reloom {

// Every parameter has these three axes; one that it lacks has size 1. Rows are a matrix's outputs
// and a vector's elements.
enum Axis : std::uint8_t { kExpert, kRow, kColumn };
constexpr std::array<Axis, 3> kAxes = {kExpert, kRow, kColumn};

struct Range {
  int64_t begin = 0;
  int64_t size = 1;

  [[nodiscard]] int64_t end() const { return begin + size; }
  bool operator==(const Range&) const = default;
};

// The size is 0 or less if they do not meet.
inline Range intersect(const Range& a, const Range& b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::min(a.end(), b.end()) - begin};
}

// A box of a parameter.
using Region = std::array<Range, 3>;

// Where a parameter's axis runs in a stored tensor.
struct Along {
  static constexpr int kNowhere = -1;  // Only for an axis that the piece spans one index of.

  int axis = kNowhere;
  int64_t step = 1;
  bool operator==(const Along&) const = default;
};

// This region of that parameter lies here in a stored tensor.
struct Piece {
  static constexpr size_t kPadding = SIZE_MAX;  // Written as zeros and ignored on reading.

  size_t parameter = kPadding;
  Region region;
  Dims origin;  // The position of the region's first element.
  std::array<Along, 3> along;

  bool operator==(const Piece&) const = default;

  // The part that lies in `box`, with its origin counted from the box's.
  [[nodiscard]] std::optional<Piece> clip(const Box& box) const;
  // The part that holds some of this region of its parameter.
  [[nodiscard]] std::optional<Piece> within(const Region& wanted) const;

  // Both in elements of a tensor with these strides.
  [[nodiscard]] int64_t offset(const Dims& strides) const;
  [[nodiscard]] int64_t stride(Axis axis, const Dims& strides) const;

  // Whether neighbours in a column lie closer together than neighbours in a row.
  [[nodiscard]] bool transposed() const {
    return along[kColumn].axis != Along::kNowhere && along[kRow].axis > along[kColumn].axis;
  }
};

}  // namespace reloom
