#include "kernels/low_rank.h"

#include <array>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/every_target.h"

namespace reloom {
namespace {

using std::int64_t;

class LowRankTest : public EveryTarget {};

TEST_P(LowRankTest, AddsTheScaledProduct) {
  const std::array<float, 2> left = {3, 4};
  const std::array<float, 2> right = {1, 2};
  std::array<float, 4> values = {0, 0, 0, 100};
  add_low_rank({left.data(), 2, right.data(), 2, 1, 2},
               {reinterpret_cast<std::byte*>(values.data()), 8, 2, 2});
  EXPECT_EQ(values, (std::array<float, 4>{6, 12, 8, 116}));
}

TEST_P(LowRankTest, GivesTheBitsOfItsTwinAndLeavesTheGapsAlone) {
  std::mt19937 generator(7);
  const auto random_values = [&](int64_t count) {
    std::normal_distribution<float> normal;
    std::vector<float> values(static_cast<size_t>(count));
    for (float& value : values) value = normal(generator);
    return values;
  };
  for (const int64_t rank : {1, 5, 16}) {
    for (const int64_t lines : {1, 4, 11}) {
      for (const int64_t length : {1, 15, 16, 49, 256, 301, 600}) {
        const std::vector<float> left = random_values(rank * (lines + 2));
        const std::vector<float> right = random_values(rank * length);
        const LowRank update{left.data(), lines + 2, right.data(), length, rank, 0.3F};
        const std::vector<float> base = random_values(lines * (length + 3));
        // One byte in, so that no value is aligned.
        std::vector<std::byte> found(base.size() * sizeof(float) + 1);
        std::memcpy(found.data() + 1, base.data(), found.size() - 1);
        std::vector<std::byte> expected = found;
        const int64_t stride = (length + 3) * int64_t{sizeof(float)};
        add_low_rank(update, {found.data() + 1, stride, lines, length});
        scalar::add_low_rank(update, {expected.data() + 1, stride, lines, length});
        ASSERT_TRUE(found == expected) << rank << " " << lines << " " << length;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, LowRankTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), target_label);

}  // namespace
}  // namespace reloom
