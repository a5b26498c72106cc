#include "kernels/levels.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "every_target.h"

namespace reloom {
namespace {

using Levels = EveryTarget;

// Codes of 4 bits, with zeros of both signs.
std::vector<float> random_levels(std::mt19937& random, size_t count) {
  std::vector<float> levels(count);
  for (float& level : levels) {
    level = static_cast<float>(random() % 8) * 0.37F;
    if (random() % 2 == 0) level = -level;
  }
  return levels;
}

TEST_P(Levels, BoundsReachHalfWayToTheNextLevel) {
  std::vector<float> levels(kLevelRun);
  levels[1] = 1;
  levels[2] = 4;
  levels[3] = -2;
  std::vector<float> low(kLevelRun);
  std::vector<float> high(kLevelRun);
  bound_levels(levels, kLevelRun, {.of_gap = 0.5, .of_peak = 0.25, .clipping = 1}, low.data(),
               high.data());
  low.resize(4);
  high.resize(4);
  EXPECT_EQ(low, (std::vector<float>{-1, 0.5, 3, -5}));
  EXPECT_EQ(high, (std::vector<float>{0.5, 2, 9, -1}));
}

TEST_P(Levels, EqualTheirScalarTwins) {
  std::mt19937 random(1);
  const Leeway leeway{0.52F, 0.25F, 0.1F, 0.01F, 1.5F, 0.02F, 0.001F};
  for (const int64_t block : {16, 32, 48, 128}) {
    const std::vector<float> levels = random_levels(random, 208);
    std::vector found(4, std::vector<float>(levels.size()));
    bound_levels(levels, block, leeway, found[0].data(), found[1].data());
    scalar::bound_levels(levels, block, leeway, found[2].data(), found[3].data());
    for (size_t at = 0; at < levels.size(); ++at) {
      ASSERT_NEAR(found[0][at], found[2][at], 1e-5) << at;
      ASSERT_NEAR(found[1][at], found[3][at], 1e-5) << at;
    }
    const std::vector<float> others = random_levels(random, levels.size());
    EXPECT_EQ(count_above(levels, others.data()), scalar::count_above(levels, others.data()));
  }
}

TEST_P(Levels, OrdersAreHeldWithinARun) {
  std::vector<float> rising(2 * kLevelRun);
  for (size_t at = 0; at < rising.size(); ++at) rising[at] = static_cast<float>(at);
  std::vector<float> coarse = rising;
  for (float& value : coarse) value = std::floor(value / 3);
  EXPECT_FALSE(has_opposite_orders(rising, coarse.data()));
  for (size_t at = 0; at + 1 < rising.size(); ++at) {
    std::vector<float> other = rising;
    std::swap(other[at], other[at + 1]);
    EXPECT_EQ(has_opposite_orders(rising, other.data()), at + 1 != kLevelRun) << at;
    EXPECT_EQ(scalar::has_opposite_orders(rising, other.data()), at + 1 != kLevelRun) << at;
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Levels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
