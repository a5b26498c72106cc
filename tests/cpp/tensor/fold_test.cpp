#include "tensor/fold.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "support/testing.h"

namespace reloom {
namespace {

// For each element of the box: its row-major index in `shape`, and its offset.
void add_elements(const FoldedBox& part, const Dims& shape, std::multimap<int64_t, int64_t>& all) {
  const Dims steps = row_major_strides(shape);
  for (int64_t number = 0; number < volume(part.box.shape); ++number) {
    int64_t rest = number;
    int64_t index = 0;
    int64_t offset = part.offset;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const int64_t at = rest % part.box.shape[axis];
      rest /= part.box.shape[axis];
      index += (part.box.origin[axis] + at) * steps[axis];
      offset += at * part.strides[axis];
    }
    all.emplace(index, offset);
  }
}

TEST(Fold, MakesExpertsOfFewLargeMatricesOnly) {
  using Size = std::array<int64_t, 3>;
  EXPECT_EQ(fold({}), (Size{1, 1, 1}));
  EXPECT_EQ(fold({7}), (Size{1, 7, 1}));
  EXPECT_EQ(fold({7, 300}), (Size{1, 7, 300}));
  EXPECT_EQ(fold({8, 0, 3}), (Size{1, 0, 1}));
  EXPECT_EQ(fold({8, 32, 4, 16}), (Size{8, 32, 64}));
  EXPECT_EQ(fold({512, 1, 4}), (Size{1, 512, 4}));
  EXPECT_EQ(fold({1'000'000, 32, 16}), (Size{1, 1'000'000, 512}));
}

TEST(Fold, AnyBoxInAnyOrderKeepsItsElements) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
    Dims shape;
    Box box;
    for (int64_t axis = up_to(5); axis > 0; --axis) {
      shape.push_back(1 + up_to(seed % 5 == 0 ? 7 : 4));
      const bool whole = up_to(1) == 0;
      box.origin.push_back(whole ? 0 : up_to(shape.back() - 1));
      box.shape.push_back(whole ? shape.back() : 1 + up_to(shape.back() - box.origin.back() - 1));
    }
    std::vector<size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (seed % 2 == 1) std::ranges::shuffle(order, random);
    Dims strides = shape;
    for (int64_t stride = 1; const size_t axis : order) {
      strides[axis] = stride;
      stride *= box.shape[axis];
    }

    const Dims folded(fold(shape));
    std::multimap<int64_t, int64_t> expected;
    std::multimap<int64_t, int64_t> found;
    add_elements({box, 0, strides}, shape, expected);
    const std::vector<FoldedBox> parts = fold_box(box, strides, shape, folded);
    for (const FoldedBox& part : parts) {
      ASSERT_TRUE(part.box.lies_in(folded)) << "seed " << seed;
      add_elements(part, folded, found);
      const Box back = unfold_box(part.box, folded, shape);
      ASSERT_EQ(fold_box(back, row_major_strides(back.shape), shape, folded).at(0).box, part.box);
      ASSERT_EQ(volume(back.shape), volume(part.box.shape));
    }
    ASSERT_EQ(found, expected) << "seed " << seed;
  }
}

TEST(Fold, CutsOnlyWhereItMust) {
  const Dims shape = {2000, 3, 40, 16};
  const auto count = [&](const Dims& size) {
    return fold_box(Box::whole(size), row_major_strides(size), shape, {2000, 1920}).size();
  };
  EXPECT_EQ(count({500, 3, 40, 16}), 1);
  EXPECT_EQ(count({500, 2, 40, 16}), 1);
  EXPECT_EQ(count({500, 3, 20, 16}), 3);
  EXPECT_THAT([] { unfold_box({{3}, {4}}, {12}, {3, 4}); }, fails_with("is no box"));
  EXPECT_THAT(
      [] {
        fold_box(Box::whole({70'000, 1}), {1, 1}, {70'000, 2}, {140'000});
      },
      fails_with("more parts than the limit"));
}

}  // namespace
}  // namespace reloom
