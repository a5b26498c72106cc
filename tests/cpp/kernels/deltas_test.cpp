#include "kernels/deltas.h"

#include <gmock/gmock.h>

#include <cstring>
#include <random>
#include <vector>

#include "kernels/every_target.h"

namespace reloom {
namespace {

class Differences : public EveryTarget {};

using Offsets = std::vector<std::uint16_t>;

// With no room to spare, so that a sanitizer sees any overrun.
Offsets found_by(decltype(find_differences)* find, const std::byte* before, const std::byte* after,
                 size_t size, size_t width) {
  Offsets offsets(size / width + kSpareOffsets);
  offsets.resize(find(before, after, size, width, offsets.data()));
  return offsets;
}

TEST_P(Differences, EachBitBelongsToItsElement) {
  constexpr size_t kSize = 152;  // Two lines and a rest.
  const std::vector<std::byte> before(kSize, std::byte{0x5A});
  for (const size_t width : {1, 2, 4, 8}) {
    for (size_t bit = 0; bit < 8 * kSize; ++bit) {
      std::vector<std::byte> after = before;
      after[bit / 8] ^= std::byte{1} << bit % 8;
      ASSERT_THAT(found_by(find_differences, before.data(), after.data(), kSize, width),
                  testing::ElementsAre(bit / 8 / width * width));
    }
  }
}

TEST_P(Differences, AreFoundAtAnyDensitySizeAndAlignment) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const size_t width = size_t{1} << seed % 4;
    const size_t size = seed < 40 ? kMostCompared : random() % 1000 / width * width;
    const size_t one_in = size_t{1} << seed / 4 % 10;
    std::vector<std::byte> first(size + 1);
    std::vector<std::byte> second(size + 3);
    std::byte* before = first.data() + 1;
    std::byte* after = second.data() + 3;
    for (size_t at = 0; at < size; ++at) before[at] = after[at] = static_cast<std::byte>(random());
    Offsets expected;
    for (size_t at = 0; at < size; at += width) {
      if (random() % one_in != 0) continue;
      const size_t byte = at + random() % width;
      after[byte] ^= static_cast<std::byte>(1 + random() % 255);
      expected.push_back(static_cast<std::uint16_t>(at));
    }
    ASSERT_EQ(found_by(find_differences, before, after, size, width), expected) << seed;
    ASSERT_EQ(found_by(scalar::find_differences, before, after, size, width), expected) << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(, Differences, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
