#include "codecs/fp8.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "codecs/fp8_scales.h"

namespace reloom {
namespace {

constexpr Block kSize = {10, 70};
constexpr std::array<Block, 5> kBlocks = {
    {{4, 16}, {1, 20}, Fp8Form::kMicroBlock, Fp8Form::kChannel, kWholeMatrix}};
constexpr std::array kDtypes = {DType::kF32, DType::kBF16, DType::kF16, DType::kF8E8M0, DType::kU8};

std::vector<float> random_matrix(unsigned seed, float deviation) {
  std::mt19937 random(seed);
  std::normal_distribution<float> draw(0, deviation);
  std::vector<float> values(kSize.rows * kSize.columns);
  for (float& value : values) value = draw(random);
  return values;
}

float peak_of(const std::vector<float>& values) {
  return std::max(std::ranges::max(values), -std::ranges::min(values));
}

// One matrix in cells of its own.
struct Coded {
  Coded(const Fp8Form& form, DType dtype)
      : codec(fp8_codec(form, {"test", {"", "_scale"}})),
        grid(codec->grid(1, {kSize.rows, kSize.columns}, dtype)),
        codes(kSize.rows * kSize.columns),
        scales(grid.rows * grid.line_bytes()),
        scale_dtype(dtype) {}

  Window window() {
    return {kSize,
            {0, kSize.rows},
            {0, kSize.columns},
            {{{codes.data(), kSize.columns, DType::kF8E4M3},
              {scales.data(), grid.line_bytes(), scale_dtype, grid.block.rows}}}};
  }
  bool encode(const std::vector<float>& values, Scaling::Given given = Scaling::Given::kNone) {
    const Lines<const std::byte> lines{{reinterpret_cast<const std::byte*>(values.data())},
                                       kSize.columns * 4};
    loss = {};
    return codec->encode({Encoding::kF32, lines, {}, kSize.rows, kSize.columns},
                         {peak_of(values), given}, window(), &loss);
  }
  std::vector<float> decode() {
    std::vector<float> values(codes.size());
    codec->decode(window(), {{reinterpret_cast<std::byte*>(values.data())}, kSize.columns * 4});
    return values;
  }

  CodecPtr codec;
  Grid grid;
  std::vector<std::byte> codes;
  std::vector<std::byte> scales;
  DType scale_dtype;
  Loss loss;
};

TEST(Fp8Codec, RoundsUnderTheScaleAsItIsStored) {
  for (const Block& block : kBlocks) {
    for (const DType dtype : kDtypes) {
      // The last gives f16 subnormal scales.
      for (const float deviation : {300.0F, 0.02F, 1e-5F}) {
        SCOPED_TRACE(testing::Message() << block.columns << name_of(dtype) << deviation);
        const std::vector<float> values = random_matrix(1, deviation);
        Coded coded({.block = block, .search = true}, dtype);
        ASSERT_TRUE(coded.encode(values));
        const std::vector<float> rounded = coded.decode();
        double errors = 0;
        for (size_t i = 0; i < values.size(); ++i) {
          ASSERT_NEAR(rounded[i], values[i], std::abs(values[i]) / 16 + deviation * 1e-4);
          errors += std::pow(double{rounded[i]} - values[i], 2);
        }
        EXPECT_NEAR(coded.loss.errors, errors, errors * 1e-3);

        const auto before = std::pair(coded.codes, coded.scales);
        std::ranges::fill(coded.codes, std::byte{0});
        ASSERT_TRUE(coded.encode(values, Scaling::Given::kAll));
        EXPECT_EQ(std::pair(coded.codes, coded.scales), before);
      }
    }
  }
}

TEST(Fp8Codec, SearchLowersTheErrorOfEveryRowOrLeavesIt) {
  const std::vector<float> values = random_matrix(2, 0.02F);
  std::array<std::vector<double>, 2> errors;
  for (const bool search : {false, true}) {
    Coded coded({.block = Fp8Form::kChannel, .search = search}, DType::kBF16);
    ASSERT_TRUE(coded.encode(values));
    std::vector<double>& rows = errors[search ? 1 : 0];
    rows.resize(kSize.rows);
    for (size_t i = 0; const float value : coded.decode()) {
      rows[i / kSize.columns] += std::pow(double{value} - values[i], 2);
      ++i;
    }
  }
  EXPECT_TRUE(std::ranges::equal(errors[1], errors[0], std::less_equal()));
  EXPECT_NE(errors[1], errors[0]);
}

TEST(Fp8Codec, AGivenScaleStaysAndClips) {
  const std::vector<float> values = random_matrix(3, 1);
  for (const float scale : {0x1p-8F, -0x1p-8F, 0.0F}) {
    Coded coded({.block = kWholeMatrix}, DType::kF32);
    ASSERT_TRUE(store_fp8_scales({&scale, 1}, DType::kF32, coded.scales.data()));
    ASSERT_TRUE(coded.encode(values, Scaling::Given::kMatrix));
    EXPECT_EQ(coded.codec->capacity(coded.window()), 464 * std::abs(scale));
    const float top = 448 * std::abs(scale);
    for (size_t i = 0; const float value : coded.decode()) {
      const float wanted = std::clamp(values[i++], -top, top);
      ASSERT_NEAR(value, wanted, std::abs(wanted) / 16 + 1e-5) << scale;
    }
  }
}

TEST(Fp8Codec, RefusesWhatItsCellsCannotHold) {
  std::vector<float> values = random_matrix(4, 1e9F);
  EXPECT_FALSE(Coded({.block = Fp8Form::kChannel}, DType::kF16).encode(values));
  Coded coded({.block = kWholeMatrix}, DType::kBF16);
  EXPECT_TRUE(coded.encode(values));
  values.back() = NAN;
  EXPECT_FALSE(coded.encode(values, Scaling::Given::kAll));
}

TEST(Fp8Codec, ReadsEveryExponent) {
  for (int exponent = 0; exponent < 256; ++exponent) {
    const auto cell = static_cast<std::byte>(exponent);
    float scale = 0;
    load_fp8_scales(&cell, DType::kF8E8M0, {&scale, 1});
    EXPECT_TRUE(exponent == 255 ? std::isnan(scale) : scale == std::ldexp(1.0F, exponent - 127));
  }
}

TEST(Fp8Codec, TakesNoScalesOfColumnsForThoseOfRows) {
  const auto accepts = [](const Block& block, const Dims& shape) {
    return Coded({.block = block}, DType::kF32).codec->accepts(1, shape, {8, 8});
  };
  EXPECT_TRUE(accepts(Fp8Form::kChannel, {8, 1}) && accepts(Fp8Form::kChannel, {8}));
  EXPECT_FALSE(accepts(Fp8Form::kChannel, {1, 8}) || accepts(Fp8Form::kChannel, {}));
  EXPECT_TRUE(accepts(kWholeMatrix, {}) && accepts(kWholeMatrix, {1}) &&
              accepts(kWholeMatrix, {1, 1}));
  EXPECT_FALSE(accepts(kWholeMatrix, {8}) || accepts({4, 8}, {2}));
}

}  // namespace
}  // namespace reloom
