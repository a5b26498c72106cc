// The oracle encodes a whole matrix each way, and compares block by block in plain loops.

#include "codecs/keeping.h"

#include <bit>
#include <map>
#include <optional>

#include "matrices.h"

namespace reloom {
namespace {

using Given = Scaling::Given;

// What a trainer saved, and what it had rounded the release to when it began.
struct Saved {
  DType dtype;
  DType start;
};

constexpr std::array<Saved, 4> kSaved = {{{DType::kBF16, DType::kBF16},
                                          {DType::kF32, DType::kF32},
                                          {DType::kF32, DType::kBF16},
                                          {DType::kF16, DType::kF16}}};

class Keeping : public testing::TestWithParam<NamedCodec> {
 protected:
  // The first is larger than what a Keeper works on at once.
  Matrix release(unsigned seed) {
    random_.seed(seed);
    saved_ = kSaved[seed % kSaved.size()];
    Matrix matrix(GetParam().codec, random_);
    if (seed == 0) matrix.resize({131, round_up(260, matrix.codec->column_unit())});
    const Floats values = matrix.draw(random_);
    EXPECT_TRUE(matrix.encode(values, {peak_of(values)}));
    return matrix;
  }

  // Empty if it cannot be encoded.
  std::optional<Matrix> like(Matrix released, const Floats& values,
                             const std::vector<Rectangle>& tiles,
                             std::optional<float> outgrown = {}) {
    const Input input(values, released.size.columns,
                      saved_.dtype == DType::kBF16 ? DType::kBF16 : DType::kF32);
    Matrix out = released.filled(0xA5);
    outcomes_ = {};
    for (const Rectangle& tile : tiles) {
      std::vector<Portion> portions;
      for (const int64_t first : {0, 1}) {
        const Progression rows{first, first < step_ ? released.size.rows : 0, step_};
        portions.push_back({rows.within(tile.rows), {0, tile.columns.size}});
      }
      if (!keeper_.encode({*released.codec, input.lines(tile), saved_.dtype, released.window(tile),
                           out.window(tile), outgrown},
                          portions)) {
        return std::nullopt;
      }
      for (const size_t parity : {0, 1}) outcomes_[parity].add(portions[parity].outcome);
    }
    return out;
  }

  [[nodiscard]] Outcome outcome() const {
    Outcome both = outcomes_[0];
    both.add(outcomes_[1]);
    return both;
  }

  std::mt19937 random_;
  Saved saved_{};
  Keeper keeper_;
  // With 2, the even and the odd rows are told apart. They then share no block.
  int64_t step_ = GetParam().codec->planes[1].block.rows == 1 ? 2 : 1;
  std::array<Outcome, 2> outcomes_;
};

// The positions under each scale.
std::vector<std::vector<size_t>> blocks_of(const Matrix& matrix) {
  Block block = matrix.grid(1).block;
  if (block == kWholeMatrix) block = matrix.grid(0).block;
  std::map<std::pair<int64_t, int64_t>, std::vector<size_t>> found;
  for (int64_t at = 0; at < matrix.size.rows * matrix.size.columns; ++at) {
    found[{at / matrix.size.columns / block.rows, at % matrix.size.columns / block.columns}]
        .push_back(at);
  }
  std::vector<std::vector<size_t>> blocks;
  blocks.reserve(found.size());
  for (auto& entry : found) blocks.push_back(std::move(entry.second));
  return blocks;
}

TEST_P(Keeping, AnUntouchedMatrixHasTheReleasesBytes) {
  for (unsigned seed = 0; seed < 8 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Matrix released = release(seed);
    released.draw_codes(random_);
    Floats values = rounded_to(saved_.start, released.decode());
    // As adding an update of zero does.
    for (float& value : values) value = value == 0 ? 0 : value;
    if (released.codec->peak_of != Codec::Peak::kNone) {
      EXPECT_TRUE(holds_peak(*released.codec, released.window(released.whole()), peak_of(values)));
    }
    const std::optional<Matrix> out = like(released, values, released.tiles(random_));
    EXPECT_TRUE(out && out->planes == released.planes);
    EXPECT_EQ(outcome().survival.update, 0);
    EXPECT_EQ(outcome().blocks, blocks_of(released).size());
    EXPECT_EQ(outcome().kept, outcome().blocks);

    values[pick(random_, std::ssize(values))] = seed % 2 == 0 ? NAN : INFINITY;
    EXPECT_FALSE(like(released, values, {released.whole()}));
  }
}

TEST_P(Keeping, AChangedBlockTakesTheScaleThatErrsLess) {
  std::array<int, 2> wins{};
  for (unsigned seed = 0; seed < 8 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Matrix released = release(seed);
    const Floats exact = released.decode();
    const Floats start = rounded_to(saved_.start, exact);
    const auto blocks = blocks_of(released);
    Floats values = start;
    std::normal_distribution<float> normal(0, 0.01F);
    for (const std::vector<size_t>& block : blocks) {
      const int64_t change = pick(random_, 4);
      if (change == 1) values[block[pick(random_, std::ssize(block))]] *= 0.99F;
      for (const size_t at : block) {
        if (change == 2) values[at] = 0.9F * values[at] + normal(random_) / 4;
        if (change == 3) values[at] = normal(random_) / 8;
      }
    }
    values = rounded_to(saved_.dtype, values);

    std::array<Floats, 2> candidates;
    for (const size_t fresh : {0, 1}) {
      Matrix candidate = released;
      ASSERT_TRUE(candidate.encode(values, {.given = fresh == 1 ? Given::kMatrix : Given::kAll}));
      candidates[fresh] = candidate.decode();
    }
    Matrix out = like(released, values, released.tiles(random_)).value();
    ASSERT_TRUE(out.planes == like(released, values, {released.whole()}).value().planes);
    const Floats written = out.decode();
    int64_t kept = 0;
    for (const std::vector<size_t>& block : blocks) {
      const auto same = [&](const Floats& a, const Floats& b) {
        return std::ranges::all_of(block, [&](size_t at) { return a[at] == b[at]; });
      };
      const auto error = [&](const Floats& rounded) {
        double sum = 0;
        for (const size_t at : block) sum += std::pow(double{rounded[at]} - values[at], 2);
        return sum;
      };
      kept += same(written, exact) ? 1 : 0;
      if (same(values, start)) {
        for (const size_t at : block) {
          ASSERT_EQ(std::bit_cast<int32_t>(written[at]), std::bit_cast<int32_t>(exact[at])) << at;
        }
        continue;
      }
      const std::array errors = {error(candidates[0]), error(candidates[1])};
      ASSERT_TRUE(same(written, candidates[0]) || same(written, candidates[1])) << block[0];
      ASSERT_LE(error(written), std::ranges::min(errors) * (1 + 1e-4)) << block[0];
      ++wins[errors[1] < errors[0] ? 1 : 0];
    }
    EXPECT_EQ(outcome().kept, kept);

    // The last portion's sums. In f32 it cannot know which start is the true one.
    Outcome sums;
    for (size_t at = 0; at < values.size(); ++at) {
      if (static_cast<int64_t>(at) / released.size.columns % step_ != step_ - 1) continue;
      const double update = values[at] - start[at];
      sums.add({{std::pow(values[at], 2), std::pow(written[at] - values[at], 2)},
                {update * update, update * (written[at] - exact[at])}});
    }
    const auto& [loss, survival, all, unchanged, rescaled] = outcomes_[step_ - 1];
    EXPECT_NEAR(loss.values, sums.loss.values, 1e-4 * sums.loss.values);
    EXPECT_NEAR(loss.errors, sums.loss.errors, 1e-4 * sums.loss.errors);
    const double slack = (saved_.dtype == DType::kBF16 ? 1e-4 : 0.02) * sums.survival.update + 1e-7;
    EXPECT_NEAR(survival.update, sums.survival.update, slack);
    EXPECT_NEAR(survival.left, sums.survival.left, slack);
  }
  EXPECT_GT(wins[0] + wins[1], 0);
  if (GetParam().codec->planes[1].block != kWholeMatrix) {
    EXPECT_GT(wins[1], 0);
  }
}

std::vector<NamedCodec> with_matrix_scales() {
  std::vector<NamedCodec> all = every_encoder();
  std::erase_if(all,
                [](const NamedCodec& each) { return each.codec->peak_of == Codec::Peak::kNone; });
  return all;
}

class Outgrowing : public Keeping {};

TEST_P(Outgrowing, AScaleGrowsAndLeavesTheOtherValuesAsTheyWere) {
  for (unsigned seed = 0; seed < 8 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Matrix released = release(seed);
    const Floats exact = released.decode();
    Floats values = rounded_to(saved_.start, exact);
    values[0] = -peak_of(values) * (1.25F + static_cast<float>(seed));
    values = rounded_to(saved_.dtype, values);
    const float peak = peak_of(values);
    const Codec& codec = *released.codec;
    ASSERT_FALSE(holds_peak(codec, released.window(released.whole()), peak));
    Matrix out = like(released, values, released.tiles(random_), peak).value();
    EXPECT_TRUE(out.planes == like(released, values, {released.whole()}, peak).value().planes);
    EXPECT_EQ(outcome().kept, 0);
    EXPECT_TRUE(holds_peak(codec, out.window(out.whole()), peak));
    EXPECT_FALSE(holds_peak(codec, out.window(out.whole()), 2.1F * peak));
    const Floats written = out.decode();
    EXPECT_NEAR(written[0], values[0], peak / 6);
    if (codec.precision.starts_with("int")) continue;
    int64_t moved = 0;
    for (size_t at = 16; at < values.size(); ++at) moved += written[at] != exact[at] ? 1 : 0;
    EXPECT_LE(moved, std::ssize(values) / 50);
  }
}

INSTANTIATE_TEST_SUITE_P(, Keeping, testing::ValuesIn(every_encoder()), codec_label);
INSTANTIATE_TEST_SUITE_P(, Outgrowing, testing::ValuesIn(with_matrix_scales()), codec_label);

}  // namespace
}  // namespace reloom
