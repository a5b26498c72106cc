#include "kernels/integers.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "encoder_inputs.h"
#include "every_target.h"

namespace reloom {
namespace {

struct Groups {
  explicit Groups(size_t count, float scale = 0, float zero = 0)
      : scales(count, scale), zeros(count, zero) {}
  operator GroupScales() { return {scales.data(), zeros.data()}; }  // NOLINT: as a view.
  bool operator==(const Groups&) const = default;

  std::vector<float> scales;
  std::vector<float> zeros;
};

std::vector<float> heavy_tailed(size_t count, float deviation) {
  std::mt19937 random(count);
  std::student_t_distribution<float> draw(5);
  std::vector<float> values(count);
  for (float& value : values) value = draw(random) * deviation;
  return values;
}

// Of each group.
std::vector<double> errors_of(std::span<const float> values, const IntegerRule& rule,
                              const ScaleSearch& search) {
  std::vector<double> errors;
  Bytes codes(rule.group);
  for (size_t at = 0; at < values.size(); at += rule.group) {
    Groups groups(1);
    Loss loss;
    EXPECT_TRUE(choose_integer_scales(values.subspan(at, rule.group), rule, search, groups));
    EXPECT_TRUE(encode_integers(values.subspan(at, rule.group), rule, groups, codes.data(), loss));
    errors.push_back(loss.errors);
  }
  return errors;
}

class Integers : public EveryTarget {};
INSTANTIATE_TEST_SUITE_P(All, Integers, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

TEST_P(Integers, EveryCodeDecodesAndEncodesUnderEveryZeroPoint) {
  for (const auto& [bits, biased] : {std::pair{4, true}, {4, false}, {8, true}, {8, false}}) {
    // With a few left over after any vector.
    const IntegerRule rule{bits, biased, (1 << bits) + 3};
    const int lowest = -(1 << (bits - 1));
    Bytes codes;
    for (int at = 0; at < rule.group; ++at) {
      const int code = lowest + at % (1 << bits);
      codes.push_back(static_cast<std::byte>(biased ? code - lowest : code));
    }
    for (int zero = lowest; zero < -lowest; ++zero) {
      Groups groups(1, zero % 2 == 0 ? 0.3F : -0.007F, static_cast<float>(zero));
      std::vector<float> values(codes.size());
      for (const auto decode : {decode_integers, scalar::decode_integers}) {
        Bytes out(4 * codes.size() + 1);
        decode(codes, rule, groups, &out[1]);
        std::memcpy(values.data(), &out[1], out.size() - 1);
        for (int at = 0; at < rule.group; ++at) {
          ASSERT_EQ(values[at],
                    static_cast<float>(lowest + at % (1 << bits) - zero) * groups.scales[0]);
        }
      }
      for (const auto encode : {encode_integers, scalar::encode_integers}) {
        Bytes again(codes.size());
        Loss loss;
        ASSERT_TRUE(encode(values, rule, groups, again.data(), loss));
        ASSERT_EQ(again, codes) << bits << " bits, zero point " << zero;
      }
    }
  }
}

TEST_P(Integers, TiesGoToTheEvenQuotientAndTheRestIsClipped) {
  std::vector<float> values = {0.5, 1.5, 2.5, -0.5, -1.5, 6.5, 1e30F, -1e30F};
  values.resize(32, 7.5);
  Bytes codes(values.size());
  Loss loss;
  Groups groups(1, 1, 1);
  ASSERT_TRUE(encode_integers(values, {4, true, 32}, groups, codes.data(), loss));
  const std::vector<int> expected = {9, 11, 11, 9, 7, 15, 15, 0, 15};
  for (size_t at = 0; at < expected.size(); ++at) {
    EXPECT_EQ(std::to_integer<int>(codes[at]), expected[at]) << at;
  }
  groups.scales[0] = 0;
  ASSERT_TRUE(encode_integers(values, {4, true, 32}, groups, codes.data(), loss));
  EXPECT_EQ(codes, Bytes(32, std::byte{9}));
}

TEST_P(Integers, NibblesAreLowFirst) {
  Bytes packed(256 + 5);
  for (size_t at = 0; at < packed.size(); ++at) packed[at] = static_cast<std::byte>(at);
  Bytes codes(2 * packed.size());
  unpack_nibbles(packed, codes.data());
  for (size_t at = 0; at < codes.size(); ++at) {
    ASSERT_EQ(std::to_integer<size_t>(codes[at]), at % 2 == 0 ? at / 2 % 16 : at / 32 % 16);
  }
  Bytes again(packed.size());
  pack_nibbles(codes.data(), again);
  EXPECT_EQ(again, packed);
}

TEST_P(Integers, ScalesAndCodesAreTheScalarTwins) {
  std::vector<float> values = heavy_tailed(2048, 0.02F);
  values.resize(values.size() + 600);
  for (const float value : heavy_tailed(1200, 1e-5F)) values.push_back(std::abs(value));
  // Of every size that f16 scales reach, subnormal ones too.
  for (size_t at = 0; const float value : mingled(40)) {
    if (std::abs(value) < 1e5F && at++ % 16 == 0) values.push_back(value);
  }
  for (const int64_t group : {3, 16, 32, 45, 130, 600}) {
    for (int form = 0; form < 24; ++form) {
      const IntegerRule rule{form % 2 == 0 ? 4 : 8, group % 2 == 0, group};
      const DType dtype = std::array{DType::kBF16, DType::kF16, DType::kF32}[form / 8];
      const ScaleSearch search(rule, dtype, (form & 2) != 0, (form & 4) != 0);
      const std::span<const float> whole(values.data(), values.size() / group * group);
      Groups found(whole.size() / group);
      Groups expected = found;
      ASSERT_TRUE(choose_integer_scales(whole, rule, search, found));
      ASSERT_TRUE(scalar::choose_integer_scales(whole, rule, search, expected));
      ASSERT_TRUE(found == expected) << "group " << group << ", form " << form;
      std::array<Bytes, 2> codes = {Bytes(whole.size()), Bytes(whole.size())};
      std::array<Loss, 2> losses;
      ASSERT_TRUE(encode_integers(whole, rule, found, codes[0].data(), losses[0]));
      ASSERT_TRUE(scalar::encode_integers(whole, rule, found, codes[1].data(), losses[1]));
      ASSERT_TRUE(codes[0] == codes[1]) << "group " << group << ", form " << form;
      EXPECT_NEAR(losses[0].values / losses[1].values, 1, 1e-4);
      EXPECT_NEAR(losses[0].errors / losses[1].errors, 1, 1e-3);
    }
  }
}

TEST_P(Integers, TheSearchNeverLosesAndMostlyWins) {
  const std::vector<float> values = heavy_tailed(1 << 13, 0.02F);
  for (int form = 0; form < 8; ++form) {
    const IntegerRule rule{form % 2 == 0 ? 4 : 8, true, form < 4 ? 32 : 128};
    const auto searched = errors_of(values, rule, {rule, DType::kBF16, (form & 2) != 0, true});
    const auto nearest = errors_of(values, rule, {rule, DType::kBF16, (form & 2) != 0, false});
    for (size_t at = 0; at < searched.size(); ++at) ASSERT_LE(searched[at], nearest[at]) << form;
    EXPECT_LT(std::reduce(searched.begin(), searched.end()),
              (rule.bits == 4 ? 0.95 : 0.99) * std::reduce(nearest.begin(), nearest.end()))
        << form;
  }
}

TEST_P(Integers, ValuesFromQuantizationAwareTrainingAreFoundAgain) {
  const IntegerRule rule{4, true, 32};
  for (const auto& [low, high] : {std::pair{-7, 5}, {-7, 7}, {-2, 7}}) {
    std::vector<float> values(32);
    for (int at = 0; at < 32; ++at) {
      values[at] = static_cast<float>(low + at % (high - low + 1)) * 0x1.7ap-9F;
    }
    EXPECT_EQ(errors_of(values, rule, {rule, DType::kBF16, false, true})[0], 0) << low << high;
  }
}

TEST_P(Integers, WhatCannotBeHeldIsRefused) {
  const IntegerRule rule{4, true, 19};
  const auto takes = [&](float value, size_t at, DType dtype) {
    std::vector<float> values(38, 1);
    values[at] = value;
    Groups groups(2, 1);
    return choose_integer_scales(values, rule, {rule, dtype, false, true}, groups);
  };
  using Limits = std::numeric_limits<float>;
  for (const size_t at : {0, 18, 25}) {
    for (const float sign : {1.F, -1.F}) {
      for (const float size : {Limits::quiet_NaN(), Limits::infinity(), Limits::max()}) {
        std::vector<float> values(38, 1);
        values[at] = std::copysign(size, sign);
        EXPECT_FALSE(takes(values[at], at, DType::kF32));
        Groups groups(2, 1);
        Bytes codes(38);
        Loss loss;
        EXPECT_FALSE(encode_integers(values, rule, groups, codes.data(), loss));
      }
      EXPECT_TRUE(takes(sign * 2e38F, at, DType::kBF16));
      EXPECT_TRUE(takes(sign * 4.9e5F, at, DType::kF16));
      EXPECT_FALSE(takes(sign * 5e5F, at, DType::kF16));
    }
  }
}

}  // namespace
}  // namespace reloom
