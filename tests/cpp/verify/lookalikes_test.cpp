#include "verify/lookalikes.h"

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

TEST_P(Search, FindsANoisyTwinAndFewStrangers) {
  std::vector<Sample> samples(600);
  for (Sample& sample : samples) sample = draw();
  Lookalikes lookalikes(samples);
  size_t offered = 0;
  for (size_t number = 0; number < samples.size(); ++number) {
    const std::vector<size_t> found = lookalikes.find(draw(samples[number], 0.9F));
    EXPECT_THAT(found, testing::Contains(number));
    offered += found.size();
  }
  EXPECT_LE(offered, samples.size() * Lookalikes::kMostFound);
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
