#include "kernels/quantize.h"

#include <vector>

#include "kernels/every_target.h"

namespace reloom {
namespace {

class Quantize : public EveryTarget {};

TEST_P(Quantize, SumsTheSurvival) {
  Survival sums;
  add_survival(std::vector<float>(37, 1), std::vector<float>(37, 3).data(),
               std::vector<float>(37, 1.5F).data(), sums);
  EXPECT_EQ(std::pair(sums.update, sums.left), std::pair(37 * 4.0, 37.0));
}

INSTANTIATE_TEST_SUITE_P(Targets, Quantize, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
