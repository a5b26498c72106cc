#include "kernels/unpack.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "kernels/every_target.h"

namespace reloom {
namespace {

using std::int64_t;

class Unpack : public EveryTarget {
 protected:
  // Of exactly this size, so that a sanitizer sees a read past the end.
  std::vector<std::byte> noise(int64_t size) {
    std::vector<std::byte> bytes(static_cast<size_t>(size));
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
    return bytes;
  }

  std::vector<float> reals(int64_t count, float unit) {
    std::vector<float> values(static_cast<size_t>(count));
    for (float& value : values) value = static_cast<float>(random_() % 256) * unit;
    return values;
  }

  std::mt19937 random_{7};
};

std::byte* place_of(std::vector<float>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

TEST_P(Unpack, CodesRunFromTheLowestBit) {
  // 1, 2, 3, 4, 5, 6, 7 and 0, in three bits each.
  const std::array<std::uint8_t, 3> codes = {0xD1, 0x58, 0x1F};
  const float scale = 0.5F;
  const float zero = 1;
  std::vector<float> found(8);
  ASSERT_TRUE(decode_grouped({.codes = reinterpret_cast<const std::byte*>(codes.data()),
                              .bits = 3,
                              .count = 8,
                              .scales = &scale,
                              .zeros = &zero,
                              .groups = 1,
                              .width = 8},
                             place_of(found)));
  EXPECT_EQ(found, (std::vector<float>{0, 0.5, 1, 1.5, 2, 2.5, 3, -0.5}));
}

TEST_P(Unpack, GroupedRowsEqualTheScalarTwin) {
  enum class Order : std::uint8_t { kImplied, kStated, kShuffled };
  for (const auto& [bits, shift] : std::vector<std::pair<int, int>>{
           {2, -1}, {3, -1}, {4, -1}, {8, -1}, {4, 0}, {4, 12}, {4, 28}}) {
    // The longest has every code in every lane.
    for (const int64_t count : {1, 8, 45, 96, 1 << 15}) {
      for (const int64_t width : {5, 16, 128}) {
        for (const Order order : {Order::kImplied, Order::kStated, Order::kShuffled}) {
          const int64_t lead = 8;
          const int64_t groups = (lead + count + width - 1) / width;
          const auto codes = noise(shift < 0 ? (count * bits + 7) / 8 : count * 4);
          const auto scales = reals(groups, 0.0137F);
          const auto zeros = reals(groups, 1);
          std::vector<std::int32_t> indices(static_cast<size_t>(count));
          for (int64_t at = lead; std::int32_t & index : indices)
            index = static_cast<std::int32_t>(at++ / width);
          if (order == Order::kShuffled) std::ranges::shuffle(indices, random_);
          const auto* stated = reinterpret_cast<const std::byte*>(indices.data());
          const GroupedRow row{
              codes.data(),  bits,         shift,  count,
              scales.data(), zeros.data(), groups, order == Order::kImplied ? nullptr : stated,
              width,         lead};
          std::vector<float> found(indices.size());
          std::vector<float> expected(indices.size());
          ASSERT_TRUE(decode_grouped(row, place_of(found)));
          ASSERT_TRUE(scalar::decode_grouped(row, 0, count, place_of(expected)));
          ASSERT_EQ(found, expected) << bits << " bits, " << count << " in groups of " << width;
        }
      }
    }
  }
}

TEST_P(Unpack, AnIndexOutsideTheGroupsIsRefusedInEveryPlace) {
  const auto codes = noise(40);
  const auto scales = reals(2, 1);
  std::vector<float> out(80);
  for (const std::int32_t bad : {-1, 2, INT32_MAX, INT32_MIN}) {
    for (size_t place = 0; place <= out.size(); ++place) {
      // The last round has it everywhere.
      std::vector<std::int32_t> indices(out.size(), place == out.size() ? bad : 1);
      indices[place % out.size()] = bad;
      EXPECT_FALSE(decode_grouped({.codes = codes.data(),
                                   .count = 80,
                                   .scales = scales.data(),
                                   .zeros = scales.data(),
                                   .groups = 2,
                                   .indices = reinterpret_cast<const std::byte*>(indices.data())},
                                  place_of(out)));
    }
  }
}

TEST_P(Unpack, NibblesEqualTheScalarTwinFromAnyStart) {
  std::vector<float> table(16);
  std::iota(table.begin(), table.end(), -3.25F);
  for (const int64_t first : {0, 1, 6, 63}) {
    for (const int64_t count : {1, 7, 64, 131, 4096}) {
      const auto codes = noise((first + count + 1) / 2);
      const auto scales = reals((first + count + 63) / 64, 0.37F);
      const NibbleRun run{codes.data(), first, count, table.data(), scales.data(), 64, first};
      std::vector<float> found(static_cast<size_t>(count));
      std::vector<float> expected(found.size());
      decode_nibbles(run, place_of(found));
      scalar::decode_nibbles(run, 0, count, place_of(expected));
      ASSERT_EQ(found, expected) << count << " from " << first;
      if (first == 0) {
        EXPECT_EQ(found[0], table[std::to_integer<size_t>(codes[0]) >> 4U] * scales[0]);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Unpack, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
