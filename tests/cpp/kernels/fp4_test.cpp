#include "kernels/fp4.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <utility>
#include <vector>

#include "kernels/encoder_inputs.h"
#include "kernels/every_target.h"

namespace reloom {
namespace {

using Kind = Fp4Scales::Kind;

class Fp4Kernels : public EveryTarget {};

// Each line of the planes has a byte to spare, which must stay as it is.
struct Encoded {
  Encoded(const SourceLines& in, const Fp4Scales& its_scales)
      : scales(its_scales),
        length(in.length),
        codes(in.count * (length / 2 + 1)),
        bytes(in.count * (length / scales.block() + 1)) {}

  Fp4Planes planes() {
    return {{{codes.data()}, length / 2 + 1}, {{bytes.data()}, length / scales.block() + 1}};
  }

  std::vector<float> decode(int64_t line) {
    std::vector<float> values(length);
    auto* out = reinterpret_cast<std::byte*>(values.data());
    const Fp4Planes at = planes();
    if (scales.kind == Kind::kPowerOfTwo) {
      EXPECT_TRUE(convert_lines(
          {Encoding::kMxfp4, {{at.codes.line(line)}}, {{at.scales.line(line)}}, 1, length},
          DType::kF32, {{out}}));
    } else {
      decode_nvfp4(at.codes.line(line), {at.scales.line(line), values.size() / kNvfp4Block}, scales,
                   out);
    }
    return values;
  }

  Fp4Scales scales;
  int64_t length;
  Bytes codes;
  Bytes bytes;
};

Encoded encoded(const std::vector<float>& values, int64_t length, const Fp4Scales& scales,
                Fp4Choice choice, Loss* loss = nullptr) {
  Bytes storage;
  const SourceLines in = lines_of(values, Encoding::kF32, length, storage);
  Encoded out(in, scales);
  EXPECT_TRUE(encode_fp4(in, scales, choice, out.planes(), loss));
  return out;
}

// Normal values, whose blocks differ in size by up to 2^20, with zeros and outliers among them.
std::vector<float> weights(size_t count) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  float size = 1;
  for (size_t i = 0; i < count; ++i) {
    if (i % 32 == 0) size = random() % 30 == 0 ? 0 : std::exp2(-0.02F * (random() % 1000));
    values[i] = size * normal(random);
    if (random() % 200 == 0) values[i] *= 30;
  }
  return values;
}

void expect_twins_agree(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice) {
  Encoded fast(in, scales);
  for (size_t i = 0; choice == Fp4Choice::kGiven && i < fast.bytes.size(); ++i) {
    fast.bytes[i] = static_cast<std::byte>(i % 128 == 127 ? 0 : i);
  }
  Encoded plain = fast;
  ASSERT_TRUE(encode_fp4(in, scales, choice, fast.planes(), nullptr));
  ASSERT_TRUE(scalar::encode_fp4(in, scales, choice, plain.planes(), nullptr));
  ASSERT_EQ(fast.bytes, plain.bytes);
  ASSERT_EQ(fast.codes, plain.codes);
}

constexpr std::array<Fp4Scales, 3> kForms = {
    {{}, {Kind::kDivided, 21.3F}, {Kind::kMultiplied, 0.047F}}};

TEST_P(Fp4Kernels, EqualTheirTwinsOnEveryBf16AndUnderEveryScale) {
  // Lines of 19 or 38 blocks end within a vector of any size.
  const std::array all = {mingled(1), mingled(1000), weights(608 * 30)};
  for (size_t turn = 0; const std::vector<float>& values : all) {
    for (const Fp4Scales& scales : kForms) {
      for (const Fp4Choice choice :
           {Fp4Choice::kNearest, Fp4Choice::kSearched, Fp4Choice::kGiven}) {
        SCOPED_TRACE(++turn);
        Bytes storage;
        const Encoding encoding = turn % 2 == 0 ? Encoding::kBF16 : Encoding::kF32;
        expect_twins_agree(lines_of(values, encoding, 608, storage), scales, choice);
      }
    }
  }
}

TEST_P(Fp4Kernels, EqualTheirTwinsUnderOddGlobalScales) {
  Bytes storage;
  const SourceLines in = lines_of(weights(4096), Encoding::kBF16, 256, storage);
  for (const float global : {0.F, 1e-44F, 1e-30F, 1e30F, -0.01F}) {
    SCOPED_TRACE(global);
    expect_twins_agree(in, {Kind::kMultiplied, global}, Fp4Choice::kSearched);
    expect_twins_agree(in, {Kind::kMultiplied, global}, Fp4Choice::kGiven);
  }
}

TEST_P(Fp4Kernels, SearchLeavesNoBlockWorseAndSumsItsLoss) {
  const std::vector<float> values = weights(32 * 1000);
  for (const Fp4Scales& scales : kForms) {
    const int64_t size = scales.block();
    Loss loss;
    std::array both = {encoded(values, size, scales, Fp4Choice::kNearest),
                       encoded(values, size, scales, Fp4Choice::kSearched, &loss)};
    std::array<double, 2> sums{};
    for (int64_t block = 0; block < std::ssize(values) / size; ++block) {
      std::array<double, 2> errors{};
      for (size_t side = 0; side < 2; ++side) {
        for (int64_t at = block * size; const double found : both[side].decode(block)) {
          errors[side] += std::pow(found - values[at++], 2);
        }
        sums[side] += errors[side];
      }
      ASSERT_LE(errors[1], errors[0]) << block;
    }
    EXPECT_LT(sums[1], sums[0] * (size == kNvfp4Block ? 0.95 : 1));
    EXPECT_NEAR(loss.errors, sums[1], sums[1] * 1e-4);
  }
}

TEST_P(Fp4Kernels, EncodingWhatWasDecodedKeepsEveryValue) {
  std::mt19937 random(5);
  std::normal_distribution<float> normal;
  std::vector<float> values(32 * 500);
  std::ranges::generate(values, [&] { return normal(random); });
  for (const Fp4Scales& scales : kForms) {
    const std::vector<float> once =
        encoded(values, std::ssize(values), scales, Fp4Choice::kSearched).decode(0);
    EXPECT_EQ(encoded(once, std::ssize(once), scales, Fp4Choice::kSearched).decode(0), once);
  }
}

TEST_P(Fp4Kernels, RoundToEvenAndClipUnderAGivenScale) {
  const std::vector<float> values = {0.5, 1, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5,
                                     5,   7, 1e30, -0.1, -6,   -1e9, 3,   0};
  Bytes storage;
  const SourceLines in = lines_of(values, Encoding::kF32, 16, storage);
  for (const Fp4Scales scales : {Fp4Scales{Kind::kDivided, 4}, {Kind::kMultiplied, 0.25}}) {
    Encoded out(in, scales);
    out.bytes[0] = std::byte{0x48};  // 4
    ASSERT_TRUE(encode_fp4(in, scales, Fp4Choice::kGiven, out.planes(), nullptr));
    EXPECT_EQ(out.codes[0], std::byte{0x21});
    EXPECT_EQ(out.decode(0),
              (std::vector<float>{0.5, 1, 0, 1, 1, 2, 2, 4, 4, 6, 6, 0, -6, -6, 3, 0}));
    out.bytes[0] = std::byte{0x7F};
    EXPECT_FALSE(encode_fp4(in, scales, Fp4Choice::kGiven, out.planes(), nullptr));
  }
}

TEST_P(Fp4Kernels, RefuseWhatWouldNotDecode) {
  for (const float bad : {NAN, -INFINITY, std::bit_cast<float>(scalar::kUnencodable)}) {
    for (size_t place = 0; place < 544; ++place) {
      std::vector<float> values(544, 1);
      values[place] = bad;
      Bytes storage;
      const Encoding encoding = place % 3 == 0 ? Encoding::kF32 : Encoding::kBF16;
      const SourceLines in = lines_of(values, encoding, 544, storage);
      for (const Fp4Scales& scales : kForms) {
        Encoded out(in, scales);
        EXPECT_FALSE(encode_fp4(in, scales, Fp4Choice::kNearest, out.planes(), nullptr));
      }
    }
  }
}

TEST_P(Fp4Kernels, SumTheLoss) {
  std::vector<float> values(32, 2.5F);
  values[0] = 6;
  Loss loss;
  encoded(values, 32, {}, Fp4Choice::kNearest, &loss);
  EXPECT_EQ(std::pair(loss.values, loss.errors), std::pair(36 + 31 * 6.25, 31 * 0.25));
}

TEST_P(Fp4Kernels, DecodeEveryCodeUnderEveryScale) {
  Bytes bytes(16 * 257 + 3);
  Bytes codes(8 * bytes.size());
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i % 257);
  // Each round of the scales moves every code on by one place.
  for (size_t i = 0; i < codes.size(); ++i) {
    const size_t low = 2 * i + i / 8 / 257;
    codes[i] = static_cast<std::byte>(low % 16 + (low + 1) % 16 * 16);
  }
  for (const Fp4Scales& scales : {kForms[1], kForms[2]}) {
    std::array<Bytes, 2> out{Bytes(8 * codes.size() + 2), Bytes(8 * codes.size() + 2)};
    decode_nvfp4(codes.data(), bytes, scales, &out[0][1]);
    scalar::decode_nvfp4(codes.data(), bytes, scales, &out[1][1]);
    ASSERT_EQ(out[0], out[1]);
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Fp4Kernels,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), target_label);

}  // namespace
}  // namespace reloom
