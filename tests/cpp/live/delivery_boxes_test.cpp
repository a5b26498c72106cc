#include "live/delivery_boxes.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace reloom {
namespace {

using Random = std::mt19937_64;

int64_t below(int64_t end, Random& random) {
  return static_cast<int64_t>(random() % static_cast<std::uint64_t>(end));
}

Dims random_shape_of(int64_t count, Random& random) {
  Dims shape;
  for (int64_t axes = below(4, random); axes > 0; --axes) {
    int64_t size = 1 + below(6, random);
    while (count % size != 0) --size;
    shape.push_back(size);
    count /= size;
  }
  shape.push_back(count);
  return shape;
}

Box random_box_in(const Dims& shape, Random& random) {
  Box box = Box::whole(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (below(2, random) == 0) continue;
    box.origin[axis] = below(shape[axis], random);
    box.shape[axis] = 1 + below(shape[axis] - box.origin[axis], random);
  }
  return box;
}

std::vector<int64_t> indices_in(const Box& box, const Dims& shape) {
  const Dims strides = row_major_strides(shape);
  std::vector<int64_t> indices;
  for (int64_t index = 0; index < volume(shape); ++index) {
    bool inside = true;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const int64_t at = index / strides[axis] % shape[axis] - box.origin[axis];
      inside &= at >= 0 && at < box.shape[axis];
    }
    if (inside) indices.push_back(index);
  }
  return indices;
}

TEST(DeliveryBoxes, RunsAreABoxsElementsInOrder) {
  Random random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const Dims shape = random_shape_of(72, random);
    const Box box = random_box_in(shape, random);
    std::vector<int64_t> found;
    for_each_run(box, shape, [&](int64_t first, int64_t own, int64_t length) {
      EXPECT_EQ(own, std::ssize(found));
      for (int64_t index = first; index < first + length; ++index) found.push_back(index);
    });
    ASSERT_EQ(found, indices_in(box, shape)) << "trial " << trial;
  }
}

TEST(DeliveryBoxes, AReshapedBoxHasTheSameElements) {
  Random random(2);
  int parts = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Dims from = random_shape_of(72, random);
    const Dims to = random_shape_of(72, random);
    const Box box = random_box_in(from, random);
    const std::optional<Box> found = reshaped(box, from, to);
    if (!found) continue;
    ASSERT_TRUE(found->lies_in(to)) << "trial " << trial;
    ASSERT_EQ(indices_in(*found, to), indices_in(box, from)) << "trial " << trial;
    parts += static_cast<int>(from != to && box.shape != from);
  }
  EXPECT_GT(parts, 100);
}

TEST(DeliveryBoxes, CellsKeepTheirBoxInTheShapesOfPlanes) {
  const Box cells{{1, 2, 32}, {1, 3, 16}};
  EXPECT_EQ(reshaped(cells, {4, 8, 64}, {4, 8, 4, 16}), (Box{{1, 2, 2, 0}, {1, 3, 1, 16}}));
  EXPECT_EQ(reshaped(cells, {4, 8, 64}, {4, 8, 1, 64, 1}),
            (Box{{1, 2, 0, 32, 0}, {1, 3, 1, 16, 1}}));
  EXPECT_EQ(reshaped({{2, 0}, {3, 1}}, {8, 1}, {8}), (Box{{2}, {3}}));
  EXPECT_EQ(reshaped({{0, 0}, {1, 1}}, {1, 1}, {}), Box{});
}

TEST(DeliveryBoxes, AnOverlayTilesTheTensorAndNamesWhatCoversEachElement) {
  Random random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const Dims shape = random_shape_of(72, random);
    std::vector<LabelledBox> boxes;
    std::vector<std::vector<size_t>> expected(72);
    for (auto count = static_cast<size_t>(below(6, random)); boxes.size() < count;) {
      boxes.push_back({random_box_in(shape, random), boxes.size()});
      for (const int64_t index : indices_in(boxes.back().box, shape)) {
        expected[static_cast<size_t>(index)].push_back(boxes.back().label);
      }
    }
    std::vector<int> times(72);
    for (const auto& [box, labels] : overlay(shape, boxes)) {
      for (const int64_t index : indices_in(box, shape)) {
        ++times[static_cast<size_t>(index)];
        ASSERT_EQ(labels, expected[static_cast<size_t>(index)]) << "trial " << trial;
      }
    }
    ASSERT_EQ(std::ranges::count(times, 1), 72) << "trial " << trial;
  }
}

}  // namespace
}  // namespace reloom
