#include "verify/lookalikes.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "support/testing.h"

namespace reloom {
namespace {

class Search : public testing::TestWithParam<size_t> {
 protected:
  // Correlated with `original` by that much.
  Sample draw(const Sample& original = {}, float correlation = 0) {
    std::vector<float> values(GetParam());
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = std::sqrt(1 - correlation * correlation) * normal_(random_);
      if (correlation != 0) values[i] += correlation * original.values()[i];
    }
    return Sample(values);
  }

 private:
  std::mt19937_64 random_{1};
  std::normal_distribution<float> normal_;
};

TEST_P(Search, FindsANoisyTwin) {
  std::vector<Sample> samples(600);
  for (Sample& sample : samples) sample = draw();
  Lookalikes lookalikes(samples);
  const auto misses = [&](float correlation, bool thorough = true) {
    int count = 0;
    for (size_t number = 0; number < samples.size(); ++number) {
      count += std::ranges::count(lookalikes.find(draw(samples[number], correlation), thorough),
                                  number) == 0;
    }
    return count;
  };
  EXPECT_EQ(misses(0.9F), 0);
  EXPECT_LE(misses(0.95F, false), 2);
  // A short sample correlates less than was meant, by chance.
  EXPECT_LE(misses(0.75F), GetParam() == 512 ? 6 : 60);
}

TEST_P(Search, ACrowdCostsNoMore) {
  const Sample original = draw();
  std::vector<Sample> samples(300);
  for (Sample& sample : samples) sample = draw(original, 0.999F);
  EXPECT_EQ(Lookalikes(samples).find(original).size(), Lookalikes::kMostFound);
}

INSTANTIATE_TEST_SUITE_P(, Search, testing::Values(48, 512));

}  // namespace
}  // namespace reloom
