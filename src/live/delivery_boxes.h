#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tensor/box.h"
#include "tensor/dtype.h"

// The geometry of a delivery.
namespace reloom {

// Empty if they share no element.
std::optional<Box> overlap(const Box& a, const Box& b);

// With its origin counted from `outer`'s.
Box relative_to(Box box, const Box& outer);

// The same elements, when their row-major tensor is given another shape. Empty if they are no box
// there.
std::optional<Box> reshaped(const Box& box, const Dims& from, const Dims& to);

struct LabelledBox {
  Box box;
  size_t label = 0;
};

// A box, and all those that cover it, in ascending order and with no repeats.
struct Covered {
  Box box;
  std::vector<size_t> labels;

  bool operator==(const Covered&) const = default;
};

// Tiles a tensor with boxes that each given one covers wholly or not at all. Neighbours with the
// same labels are joined where that leaves a box.
std::vector<Covered> overlay(const Dims& shape, std::span<const LabelledBox> boxes);

// Calls `action(index in the tensor, index in the box, length)` for each run of a box's elements
// that lie together in a row-major tensor.
template <typename Action>
void for_each_run(const Box& box, const Dims& shape, const Action& action) {
  const Dims strides = row_major_strides(shape);
  size_t outer = shape.size();
  int64_t length = 1;
  while (outer > 0 && length == strides[outer - 1]) length *= box.shape[--outer];
  const int64_t count = volume(box.shape);
  for (int64_t done = 0; done < count; done += length) {
    int64_t index = 0;
    int64_t rest = done / length;
    for (size_t axis = shape.size(); axis-- > 0;) {
      const int64_t size = axis < outer ? box.shape[axis] : 1;
      index += (box.origin[axis] + rest % size) * strides[axis];
      rest /= size;
    }
    action(index, done, length);
  }
}

// A box's share of its tensor's digest, from its row-major bytes. Weights are first cast to `held`,
// if that is a weight's dtype too.
std::uint64_t digest_box(std::span<const std::byte> bytes, DType dtype, DType held, const Box& box,
                         const Dims& shape);

}  // namespace reloom
