#include "kernels/keyed_sum.h"

#include <random>
#include <vector>

#include "kernels/every_target.h"

namespace reloom {
namespace {

class KeyedSum : public EveryTarget {};
INSTANTIATE_TEST_SUITE_P(, KeyedSum, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

TEST_P(KeyedSum, EqualsItsTwinAtAnyAlignment) {
  std::mt19937 random(0);
  for (const size_t count : {0U, 16U, 48U, 1024U}) {
    std::vector<std::uint32_t> keys(count);
    std::vector<std::byte> bytes(4 * count + 8);
    for (std::uint32_t& key : keys) key = static_cast<std::uint32_t>(random());
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    for (size_t skipped = 0; skipped < 8; ++skipped) {
      EXPECT_EQ(sum_products(&bytes[skipped], keys), scalar::sum_products(&bytes[skipped], keys));
    }
  }
}

}  // namespace
}  // namespace reloom
