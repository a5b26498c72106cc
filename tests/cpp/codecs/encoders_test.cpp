// What the executor and keeping rely on, of every encoder.

#include "codecs/round_trip.h"
#include "matrices.h"

namespace reloom {
namespace {

using Given = Scaling::Given;

constexpr unsigned kSeeds = 6;

class Encoders : public testing::TestWithParam<NamedCodec> {
 protected:
  // With a matrix that holds these values under fresh scales.
  template <typename Check>
  void for_each_seed(const Check& check) {
    for (unsigned seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
      random_.seed(seed);
      Matrix matrix(GetParam().codec, random_);
      SCOPED_TRACE(fmt::format("seed {}, {} x {}", seed, matrix.size.rows, matrix.size.columns));
      const Floats values = matrix.draw(random_);
      ASSERT_TRUE(matrix.encode(values, {peak_of(values)}));
      check(matrix, values);
    }
  }

  std::mt19937 random_;
};

Loss loss_between(const Floats& exact, const Floats& rounded) {
  Loss loss;
  for (size_t at = 0; const double value : exact) {
    loss = {loss.values + value * value, loss.errors + std::pow(rounded[at++] - value, 2)};
  }
  return loss;
}

TEST_P(Encoders, WriteEveryByteAlikeInAnyTilesAndFromEitherDtype) {
  for_each_seed([&](const Matrix& matrix, const Floats& values) {
    Matrix tiled = matrix.filled(0xA5);
    const Input narrow(values, matrix.size.columns, DType::kBF16);
    for (const Rectangle& tile : matrix.tiles(random_)) {
      ASSERT_TRUE(
          matrix.codec->encode(narrow.lines(tile), {peak_of(values)}, tiled.window(tile), nullptr));
    }
    EXPECT_TRUE(tiled.planes == matrix.planes);
  });
}

TEST_P(Encoders, LoseLittleAndSayHowMuch) {
  for_each_seed([&](Matrix& matrix, const Floats& values) {
    const Loss found = loss_between(values, matrix.decode());
    EXPECT_LT(found.errors, 0.03 * found.values);
    if (!matrix.codec->sums_loss) return;
    Loss summed;
    Matrix again = matrix;
    ASSERT_TRUE(again.encode(values, {peak_of(values)}, &summed));
    EXPECT_TRUE(again.planes == matrix.planes);
    EXPECT_NEAR(summed.values, found.values, 1e-3 * found.values);
    EXPECT_NEAR(summed.errors, found.errors, 1e-2 * found.errors + 1e-12 * found.values);
  });
}

TEST_P(Encoders, KeepAGivenScaleOfTheMatrix) {
  for_each_seed([&](const Matrix& matrix, Floats values) {
    for (float& value : values) value *= 0.6F;
    Matrix given = matrix;
    ASSERT_TRUE(given.encode(values, {.given = Given::kMatrix}));
    Matrix fresh = matrix;
    ASSERT_TRUE(fresh.encode(values, {peak_of(values)}));
    if (matrix.codec->peak_of == Codec::Peak::kNone) {
      EXPECT_TRUE(given.planes == fresh.planes);
    }
    for (size_t plane = 0; plane < matrix.planes.size(); ++plane) {
      if (matrix.grid(plane).block != kWholeMatrix) continue;
      EXPECT_TRUE(given.planes[plane] == matrix.planes[plane]);
    }
    const Loss found = loss_between(values, given.decode());
    EXPECT_LT(found.errors, 0.03 * found.values);
  });
}

TEST_P(Encoders, ChooseTheNearestCodesUnderGivenScales) {
  for_each_seed([&](Matrix& matrix, const Floats& /*values*/) {
    matrix.draw_codes(random_);
    const Floats reached = matrix.decode();
    if (matrix.codec->peak_of != Codec::Peak::kNone) {
      EXPECT_LE(peak_of(reached), matrix.codec->capacity(matrix.window(matrix.whole())));
    }
    Matrix again = matrix;
    std::ranges::fill(again.planes[0], std::byte{0});
    ASSERT_TRUE(again.encode(reached, {.given = Given::kAll}));
    EXPECT_TRUE(again.decode() == reached);

    // Some of these lie past what the scales reach.
    Floats moved = reached;
    std::uniform_real_distribution<float> factor(0.8F, 1.3F);
    for (float& value : moved) value *= factor(random_);
    ASSERT_TRUE(again.encode(moved, {.given = Given::kAll}));
    EXPECT_TRUE(
        std::equal(again.planes.begin() + 1, again.planes.end(), matrix.planes.begin() + 1));
    for (size_t at = 0; const float value : again.decode()) {
      const float slack = 1e-6F * std::abs(moved[at]);
      ASSERT_LE(std::abs(value - moved[at]), std::abs(reached[at] - moved[at]) + slack) << at;
      ++at;
    }
  });
}

TEST_P(Encoders, RefuseWhatIsNoNumber) {
  for_each_seed([&](const Matrix& matrix, Floats values) {
    const float peak = peak_of(values);
    values[pick(random_, std::ssize(values))] = std::array{NAN, -INFINITY}[pick(random_, 2)];
    for (const Given given : {Given::kNone, Given::kMatrix, Given::kAll}) {
      EXPECT_FALSE(Matrix(matrix).encode(values, {peak, given})) << static_cast<int>(given);
    }
    EXPECT_FALSE(round_rows({.codec = matrix.codec}, values, matrix.size.columns));
  });
}

TEST_P(Encoders, HoldZerosAndRoundRows) {
  for_each_seed([&](Matrix& matrix, const Floats& values) {
    Floats rounded = values;
    ASSERT_TRUE(round_rows({.codec = matrix.codec}, rounded, matrix.size.columns));
    const Loss found = loss_between(values, rounded);
    EXPECT_GT(found.errors, 0);
    EXPECT_LT(found.errors, 0.03 * found.values);
    const Floats zeros(values.size());
    ASSERT_TRUE(matrix.encode(zeros, {}));
    EXPECT_TRUE(matrix.decode() == zeros);
  });
}

INSTANTIATE_TEST_SUITE_P(, Encoders, testing::ValuesIn(every_encoder()), codec_label);

}  // namespace
}  // namespace reloom
