#include "live/delivery_boxes.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "kernels/kernels.h"
#include "kernels/reductions.h"
#include "tensor/piece.h"

namespace reloom {
namespace {

Range side_of(const Box& box, size_t axis) { return {box.origin[axis], box.shape[axis]}; }

// Sets these axes of `box` to a run of their elements. False if the run is no box.
bool place_run(Range run, const Dims& shape, Range axes, Box& box) {
  for (auto axis = static_cast<size_t>(axes.end()); axis-- > static_cast<size_t>(axes.begin);) {
    const int64_t size = shape[axis];
    box.origin[axis] = run.begin % size;
    box.shape[axis] = std::min(run.size, size);
    if (box.origin[axis] + box.shape[axis] > size || run.size % box.shape[axis] != 0) return false;
    run = {run.begin / size, run.size / box.shape[axis]};
  }
  return true;
}

// The results are whole along the axes before `axis`.
std::vector<Covered> overlay_from(size_t axis, const Dims& shape,
                                  std::vector<const LabelledBox*> boxes) {
  if (axis == shape.size()) {
    std::vector<size_t> labels(boxes.size());
    std::ranges::transform(boxes, labels.begin(), &LabelledBox::label);
    std::ranges::sort(labels);
    labels.erase(std::unique(labels.begin(), labels.end()), labels.end());
    return {{Box::whole(shape), std::move(labels)}};
  }
  const auto side = [axis](const LabelledBox* each) { return side_of(each->box, axis); };
  std::ranges::sort(boxes, {}, [&](const LabelledBox* each) { return side(each).begin; });
  std::vector<Covered> all;
  std::vector<Covered> slab;  // What lies across `stretch`.
  Range stretch{0, 0};
  const auto close_slab = [&] {
    for (Covered& covered : slab) {
      covered.box.origin[axis] = stretch.begin;
      covered.box.shape[axis] = stretch.size;
      all.push_back(std::move(covered));
    }
  };
  std::vector<const LabelledBox*> open;
  auto next = boxes.begin();
  for (int64_t at = 0; at < shape[axis]; at = stretch.end()) {
    std::erase_if(open, [&](const LabelledBox* each) { return side(each).end() == at; });
    while (next != boxes.end() && side(*next).begin == at) open.push_back(*next++);
    int64_t end = next == boxes.end() ? shape[axis] : side(*next).begin;
    for (const LabelledBox* each : open) end = std::min(end, side(each).end());
    std::vector<Covered> across = overlay_from(axis + 1, shape, open);
    if (across != slab) {
      close_slab();
      slab = std::move(across);
      stretch.begin = at;
    }
    stretch.size = end - stretch.begin;
  }
  close_slab();
  return all;
}

// As torch casts them: one that overflows becomes infinite.
Values cast_values(const Values& values, DType dtype, std::vector<float>& room) {
  if (values.dtype == dtype) return values;
  room.resize(static_cast<size_t>(values.count));
  auto* out = reinterpret_cast<std::byte*>(room.data());
  std::ignore = convert_lines({plain_encoding(values.dtype), {{values.data}}, {}, 1, values.count},
                              dtype, {{out}});
  return {out, values.count, dtype};
}

}  // namespace

std::optional<Box> overlap(const Box& a, const Box& b) {
  Box both = a;
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    const Range side = intersect(side_of(a, axis), side_of(b, axis));
    if (side.size <= 0) return std::nullopt;
    both.origin[axis] = side.begin;
    both.shape[axis] = side.size;
  }
  return both;
}

Box relative_to(Box box, const Box& outer) {
  for (size_t axis = 0; axis < box.origin.size(); ++axis) box.origin[axis] -= outer.origin[axis];
  return box;
}

std::optional<Box> reshaped(const Box& box, const Dims& from, const Dims& to) {
  if (from == to) return box;
  if (volume(from) != volume(to)) return std::nullopt;
  Box result = Box::whole(to);
  if (box.shape == from) return result;
  // Axes go in the least groups that hold equally many elements on both sides.
  for (size_t ours = 0, theirs = 0; ours < from.size();) {
    const auto first = static_cast<int64_t>(theirs);
    Range run{0, 1};
    int64_t own_size = 1;
    int64_t their_size = 1;
    do {
      if (run.size > 1 && box.shape[ours] != from[ours]) return std::nullopt;
      run = {run.begin * from[ours] + box.origin[ours], run.size * box.shape[ours]};
      own_size *= from[ours++];
      while (their_size < own_size) their_size *= to[theirs++];
    } while (own_size != their_size);
    if (!place_run(run, to, {first, static_cast<int64_t>(theirs) - first}, result)) {
      return std::nullopt;
    }
  }
  return result;
}

std::vector<Covered> overlay(const Dims& shape, std::span<const LabelledBox> boxes) {
  std::vector<const LabelledBox*> solid;
  for (const LabelledBox& each : boxes) {
    if (volume(each.box.shape) > 0) solid.push_back(&each);
  }
  return overlay_from(0, shape, std::move(solid));
}

std::uint64_t digest_box(std::span<const std::byte> bytes, DType dtype, DType held, const Box& box,
                         const Dims& shape) {
  if (!box.lies_in(shape) || std::ssize(bytes) != checked_mul(volume(box.shape), size_of(dtype))) {
    fail("{} bytes of {} are no box of {} at {} in a tensor of shape {}", bytes.size(),
         name_of(dtype), to_string(box.shape), to_string(box.origin), to_string(shape));
  }
  constexpr int64_t kCastValues = 8 * kKiB;
  if (!is_weight_dtype(dtype) || !is_weight_dtype(held) || held == DType::kF32) held = dtype;
  const DType hashed = held == DType::kF16 ? DType::kF32 : held;
  const Values all{bytes.data(), volume(box.shape), dtype};
  std::vector<float> narrow;
  std::vector<float> wide;
  std::uint64_t digest = 0;
  for_each_run(box, shape, [&](int64_t first, int64_t own, int64_t length) {
    for (int64_t done = 0; done < length; done += kCastValues) {
      const Values part = all.part(own + done, std::min(kCastValues, length - done));
      const auto index = static_cast<std::uint64_t>(first + done);
      const auto [even, odd] = hash_values(
          cast_values(cast_values(part, held, narrow), hashed, wide), {{index, index + 1}, 2});
      digest += even + odd;
    }
  });
  return digest;
}

}  // namespace reloom
