#include "kernels/changes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "base/checked.h"
#include "every_target.h"

namespace reloom {
namespace {

using Floats = std::vector<float>;

class Changes : public EveryTarget {};

// At an odd address. bf16 takes the upper halves.
struct Values {
  Values(const Floats& values, bool narrow, int64_t columns) : bytes(1 + 4 * values.size()) {
    const size_t size = narrow ? 2 : 4;
    for (size_t at = 0; at < values.size(); ++at) {
      std::memcpy(&bytes[1 + at * size], reinterpret_cast<const char*>(&values[at]) + 4 - size,
                  size);
    }
    lines = {narrow ? Encoding::kBF16 : Encoding::kF32,
             {{&bytes[1]}, columns * static_cast<int64_t>(size)},
             {},
             std::ssize(values) / columns,
             columns};
  }

  std::vector<std::byte> bytes;
  SourceLines lines;
};

TEST_P(Changes, OnlyTheNearestBf16IsNoUpdate) {
  constexpr int64_t kColumns = 16;
  for (std::uint32_t upper = 0; upper < 0x10000; ++upper) {
    // Just below a tie, on it and just above, in turn.
    const std::uint32_t lower = 0x7FFF + upper % 3;
    const bool up = lower > 0x8000 || (lower == 0x8000 && upper % 2 == 1);
    Floats released(kColumns);
    released[upper % kColumns] = std::bit_cast<float>(upper << 16 | lower);
    for (const std::uint32_t step : {0, 1}) {
      Floats values(kColumns);
      const float value = values[upper % kColumns] = std::bit_cast<float>((upper + step) << 16);
      const bool same =
          (step == 1) == up && std::isfinite(value) && std::isfinite(released[upper % kColumns]);
      const Values in(values, upper % 5 < 3, kColumns);
      Loss loss;
      Survival survival;
      ASSERT_EQ(add_outcome({in.lines, released.data(), released.data(), kColumns}, released.data(),
                            loss, survival),
                !same)
          << upper;
    }
  }
}

TEST_P(Changes, SumsAndChoicesAreTheScalarTwins) {
  std::array<int, 3> chosen{};
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto rows = static_cast<int64_t>(1 + random() % 3);
    const auto columns = static_cast<int64_t>(1 + random() % 300);
    const int64_t width = std::array<int64_t, 6>{1, 7, 16, 24, 128, columns}[seed % 6];
    const float size = seed % 50 == 0 ? 1e25F : 1;
    std::normal_distribution<float> normal(0, size);
    const auto rarely = [&] { return random() % (rows * width) == 0; };
    Floats released;
    Floats values;
    Floats same;
    Floats fresh;
    for (int64_t at = 0; at < rows * columns; ++at) {
      released.push_back(std::bit_cast<float>(std::bit_cast<int32_t>(normal(random)) & ~0xFFFF));
      values.push_back(rarely() ? normal(random) : released.back());
      same.push_back(rarely() ? normal(random) : released.back());
      // So near that the order of the sums decides.
      fresh.push_back(std::nextafter(same.back(), normal(random)));
    }
    const Values in(values, seed % 4 < 2, columns);
    const Trained trained{in.lines, released.data(), released.data(), columns};
    std::array<Loss, 2> loss;
    std::array<Survival, 2> survival;
    EXPECT_EQ(add_outcome(trained, same.data(), loss[0], survival[0]),
              scalar::add_outcome(trained, same.data(), loss[1], survival[1]));
    const double slack = 1e-5 * (loss[1].values + loss[1].errors + survival[1].update);
    EXPECT_NEAR(loss[0].values, loss[1].values, slack);
    EXPECT_NEAR(loss[0].errors, loss[1].errors, slack);
    EXPECT_NEAR(survival[0].update, survival[1].update, slack);
    EXPECT_NEAR(survival[0].left, survival[1].left, slack);

    BlockScores scores;
    std::vector<CellChoice> found(static_cast<size_t>(ceil_div(columns, width)));
    std::vector<CellChoice> expected = found;
    choose_blocks(trained, {same.data(), fresh.data()}, width, scores, found.data());
    scalar::choose_blocks(trained, {same.data(), fresh.data()}, width, scores, expected.data());
    ASSERT_TRUE(found == expected);
    for (const CellChoice choice : found) ++chosen[static_cast<size_t>(choice)];
  }
  EXPECT_GT(std::ranges::min(chosen), 100);
}

TEST_P(Changes, EachRunComesFromItsChoice) {
  std::mt19937 random(1);
  for (const size_t run : {1, 2, 3, 4, 8, 16, 64}) {
    for (const size_t size : {1, 64, 131, 256}) {
      std::array<std::vector<std::byte>, 3> lines;
      for (std::vector<std::byte>& line : lines) {
        while (line.size() < size) line.push_back(static_cast<std::byte>(random()));
      }
      std::vector<CellChoice> choices;
      std::vector<std::byte> expected;
      for (size_t at = 0; at < size; ++at) {
        if (at % run == 0) choices.push_back(static_cast<CellChoice>(random() % 3));
        expected.push_back(lines[static_cast<size_t>(choices.back())][at]);
      }
      merge_runs(choices.data(), static_cast<int64_t>(run),
                 {lines[0].data(), lines[1].data(), lines[2].data()}, lines[0]);
      EXPECT_TRUE(lines[0] == expected) << run << " " << size;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Changes, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
