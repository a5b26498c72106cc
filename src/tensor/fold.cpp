#include "tensor/fold.h"

#include <algorithm>
#include <utility>

namespace reloom {
namespace {

// Each expert costs a fragment, and a read of its own.
constexpr int64_t kMostExperts = 1024;
constexpr int64_t kLeastMatrix = 256;
constexpr int64_t kMostBoxes = 1 << 16;

// For each folded axis, the declared ones that it joins, innermost first and without those of
// size 1.
std::vector<std::vector<size_t>> joined_axes(const Dims& declared, const Dims& folded) {
  std::vector<std::vector<size_t>> groups(folded.size());
  size_t next = declared.size();
  bool fits = volume(declared) == volume(folded);
  for (size_t axis = folded.size(); fits && axis-- > 0;) {
    int64_t size = 1;
    while (size < folded[axis] && next > 0) {
      size *= declared[--next];
      if (declared[next] > 1) groups[axis].push_back(next);
    }
    fits = size == folded[axis];
  }
  if (!fits) fail("the shape {} does not fold to {}", to_string(declared), to_string(folded));
  return groups;
}

// What a box covers of one folded axis: runs of one size, whose elements lie `stride` apart.
struct Runs {
  int64_t size = 1;
  int64_t stride = 0;
  std::vector<std::pair<int64_t, int64_t>> starts = {{0, 0}};  // Positions and offsets.
};

void check_count(size_t boxes, int64_t times, const Box& box) {
  if (checked_mul(static_cast<int64_t>(boxes), times) <= kMostBoxes) return;
  fail(
      "its chunk of shape {} at {} falls into more parts than the limit of {}. Save it contiguous, "
      "and cut along its first two axes only",
      to_string(box.shape), to_string(box.origin), kMostBoxes);
}

Runs runs_along(const std::vector<size_t>& axes, const Box& box, const Dims& strides,
                const Dims& declared) {
  Runs runs;
  int64_t weight = 1;  // How far one step along a declared axis goes on the folded one.
  for (const size_t axis : axes) {
    const int64_t count = box.shape[axis];
    if (weight == 1) runs.stride = strides[axis];
    for (auto& start : runs.starts) start.first += box.origin[axis] * weight;
    if (runs.size == weight && strides[axis] == checked_mul(runs.stride, weight)) {
      runs.size *= count;
    } else {
      const size_t earlier = runs.starts.size();
      check_count(earlier, count, box);
      for (int64_t step = 1; step < count; ++step) {
        for (size_t index = 0; index < earlier; ++index) {
          const auto [position, offset] = runs.starts[index];
          runs.starts.emplace_back(position + step * weight, offset + step * strides[axis]);
        }
      }
    }
    weight *= declared[axis];
  }
  return runs;
}

}  // namespace

std::array<int64_t, 3> fold(const Dims& shape) {
  const int64_t values = volume(shape);
  if (values == 0 || shape.empty()) return {1, values, 1};
  const int64_t rest = values / shape[0];
  if (shape.size() < 3 || shape[0] > kMostExperts || rest < kLeastMatrix) {
    return {1, shape[0], rest};
  }
  return {shape[0], shape[1], rest / shape[1]};
}

std::vector<FoldedBox> fold_box(const Box& box, const Dims& strides, const Dims& declared,
                                const Dims& folded) {
  if (volume(box.shape) == 0) return {};
  const std::vector<std::vector<size_t>> groups = joined_axes(declared, folded);
  const Dims zeros = Dims::zeros(folded.size());
  std::vector<FoldedBox> parts = {{{zeros, zeros}, 0, zeros}};
  int64_t inner = 1;  // The stride that an axis would have if the parts were row-major.
  for (size_t axis = folded.size(); axis-- > 0;) {
    const Runs runs = runs_along(groups[axis], box, strides, declared);
    const int64_t stride = runs.size == 1 ? inner : runs.stride;
    inner = checked_mul(stride, runs.size);
    check_count(parts.size(), std::ssize(runs.starts), box);
    std::vector<FoldedBox> more;
    for (const auto& [position, offset] : runs.starts) {
      for (FoldedBox part : parts) {
        part.box.origin[axis] = position;
        part.box.shape[axis] = runs.size;
        part.offset += offset;
        part.strides[axis] = stride;
        more.push_back(part);
      }
    }
    parts = std::move(more);
  }
  return parts;
}

Box unfold_box(const Box& box, const Dims& folded, const Dims& declared) {
  Box result = Box::whole(declared);
  for (size_t outer = 0; const std::vector<size_t>& axes : joined_axes(declared, folded)) {
    int64_t begin = box.origin[outer];
    int64_t size = box.shape[outer++];
    for (const size_t axis : axes) {
      result.origin[axis] = begin % declared[axis];
      result.shape[axis] = std::min(size, declared[axis]);
      if (size % result.shape[axis] != 0 || !result.lies_in(declared)) {
        fail("the box of shape {} at {} is no box of {}", to_string(box.shape),
             to_string(box.origin), to_string(declared));
      }
      begin /= declared[axis];
      size /= result.shape[axis];
    }
  }
  return result;
}

}  // namespace reloom
