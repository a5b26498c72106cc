#include "kernels/fp8.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/encoder_inputs.h"
#include "kernels/every_target.h"

namespace reloom {
namespace {

class Fp8Kernels : public EveryTarget {};

TEST_P(Fp8Kernels, EqualTheirTwinsOnRaggedBlocks) {
  const std::vector<float> values = mingled(3000);
  for (const Encoding encoding : {Encoding::kBF16, Encoding::kF32}) {
    for (int64_t at = 0, length = 1; at + 5 * length < std::ssize(values);
         length = length % 150 + 1) {
      Bytes storage;
      const auto first = values.begin() + at;
      const int64_t lines = length % 2 == 0 ? 5 : 1;
      const SourceLines in = lines_of({first, first + lines * length}, encoding, length, storage);
      const int64_t width = std::array<int64_t, 5>{1, 7, 32, 50, int64_t{1} << 48}[length / 2 % 5];
      std::array scales{std::vector<float>(length), std::vector<float>(length)};
      ASSERT_TRUE(find_block_peaks(in, width, scales[0].data()));
      ASSERT_TRUE(scalar::find_block_peaks(in, width, scales[1].data()));
      ASSERT_EQ(scales[0], scales[1]) << at;

      // Some clip.
      for (float& scale : scales[0]) scale = std::max(scale / (400 + length), 0x1p-127F);
      std::array<Bytes, 2> out{Bytes(5 * (length + 1)), Bytes(5 * (length + 1))};
      Loss loss;
      encode_fp8(in, {scales[0].data(), width}, {{out[0].data()}, length + 1},
                 length % 3 == 0 ? &loss : nullptr);
      scalar::encode_fp8(in, {scales[0].data(), width}, {{out[1].data()}, length + 1}, &loss);
      ASSERT_EQ(out[0], out[1]) << at;

      const float scale = std::max(std::ranges::max(scales[1]) / 448, 0x1p-126F);
      ASSERT_EQ(fp8_error(in.some_lines(0, 1), scale),
                scalar::fp8_error(in.some_lines(0, 1), scale));
      at += lines * length;
    }
  }
}

TEST_P(Fp8Kernels, EncodeEveryFractionUnderEveryScale) {
  for (const int exponent : {1, 9, 15, 120, 253}) {
    for (int fraction = 0; fraction < 128; fraction += exponent == 120 ? 1 : 17) {
      // The largest value, and all those of the 20 binades below it, with alternating signs.
      const int largest = exponent << 7 | fraction;
      std::vector<float> values(20 * 128);
      for (int step = 0; step < std::ssize(values); ++step) {
        const auto magnitude = std::bit_cast<float>(std::max(largest - step, 0) << 16);
        values[step] = step % 3 == 0 ? -magnitude : magnitude;
      }
      Bytes storage;
      const SourceLines in = lines_of(values, Encoding::kBF16, 128, storage);
      std::array<Bytes, 2> out{Bytes(values.size()), Bytes(values.size())};
      // Powers of two make ties, and the least of all scales makes infinite quotients.
      float scale = fraction % 8 == 7 ? std::ldexp(1.0F, exponent - 135) : -values[0] / 448;
      if (fraction == 17) scale = std::numeric_limits<float>::denorm_min();
      encode_fp8(in, {&scale, 128}, {{out[0].data()}, 128}, nullptr);
      scalar::encode_fp8(in, {&scale, 128}, {{out[1].data()}, 128}, nullptr);
      ASSERT_EQ(out[0], out[1]) << exponent << " " << fraction;
    }
  }
}

TEST_P(Fp8Kernels, SumTheErrorInUnitsOfTheScale) {
  Bytes storage;
  // Quotients of 17 and 100 become 16 and 96.
  std::vector<float> values(37, -34);
  values[36] = 200;
  EXPECT_EQ(fp8_error(lines_of(values, Encoding::kBF16, 37, storage), 2), 36 + 16);
}

TEST_P(Fp8Kernels, RefuseWhatWouldNotDecode) {
  for (const float bad : {NAN, -INFINITY, std::bit_cast<float>(scalar::kUnencodable)}) {
    for (size_t place = 0; place < 128; ++place) {
      std::vector<float> values(128, 1);
      values[place] = bad;
      Bytes storage;
      std::array<float, 2> peaks{};
      EXPECT_FALSE(
          find_block_peaks(lines_of(values, Encoding::kBF16, 64, storage), 40, peaks.data()));
    }
  }
}

TEST_P(Fp8Kernels, DecodeEveryCodeInBlocksOfAnyWidth) {
  Bytes codes(300);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<std::byte>(i);
  std::vector<float> scales(301);
  std::iota(scales.begin(), scales.end(), 0.3F);
  for (const int64_t width : {16, 1, 7, 32, 40, 1 << 30, 128, 20}) {
    std::array<Bytes, 2> out{Bytes(1202), Bytes(1202)};
    decode_fp8(codes, {scales.data(), width}, &out[0][1]);
    scalar::decode_fp8(codes, {scales.data(), width}, &out[1][1]);
    ASSERT_EQ(out[0], out[1]) << width;
    // NaN takes a path of its own. The last round has one at the end alone.
    codes[127] = codes[255] = std::byte{0};
    if (width == 128) codes.back() = std::byte{255};
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Fp8Kernels,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), target_label);

}  // namespace
}  // namespace reloom
