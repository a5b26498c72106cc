#include "kernels/fp8.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/encoder_inputs.h"
#include "kernels/every_target.h"

namespace reloom {
namespace {

class Fp8Kernels : public EveryTarget {};

TEST_P(Fp8Kernels, Fp8EqualsItsTwinOnRaggedBlocks) {
  const std::vector<float> values = mingled(3000);
  for (const Encoding encoding : {Encoding::kBF16, Encoding::kF32}) {
    for (int64_t at = 0, length = 1; at + 5 * length < std::ssize(values);
         length = length % 150 + 1) {
      Bytes storage;
      const auto first = values.begin() + at;
      const SourceLines in = lines_of({first, first + 5 * length}, encoding, length, storage);
      std::array<Bytes, 2> out{Bytes(5 * (length + 1)), Bytes(5 * (length + 1))};
      std::array<Bytes, 2> scales{Bytes(4 * length + 1), Bytes(4 * length + 1)};
      const Fp8Rule rule{std::array{1, 7, 32, 50, 128}[at / 5 % 5], length % 2 == 0};
      Loss loss;
      ASSERT_TRUE(encode_fp8(in, rule, {{out[0].data()}, length + 1}, &scales[0][1],
                             length % 3 == 0 ? &loss : nullptr));
      ASSERT_TRUE(
          scalar::encode_fp8(in, rule, {{out[1].data()}, length + 1}, &scales[1][1], &loss));
      ASSERT_EQ(std::pair(out[0], scales[0]), std::pair(out[1], scales[1])) << at;
      at += 5 * length;
    }
  }
}

TEST_P(Fp8Kernels, Fp8EqualsItsTwinOnEveryFractionUnderEveryScale) {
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
      Bytes scale(4);
      const Fp8Rule rule{128, fraction % 8 == 7};
      ASSERT_TRUE(encode_fp8(in, rule, {{out[0].data()}, 128}, scale.data(), nullptr));
      ASSERT_TRUE(scalar::encode_fp8(in, rule, {{out[1].data()}, 128}, scale.data(), nullptr));
      ASSERT_EQ(out[0], out[1]) << exponent << " " << fraction;
    }
  }
}

TEST_P(Fp8Kernels, RefusesWhatWouldNotDecode) {
  for (const float bad : {NAN, -INFINITY, std::bit_cast<float>(scalar::kUnencodable)}) {
    for (size_t place = 0; place < 64; ++place) {
      std::vector<float> values(64, 1);
      values[place] = bad;
      Bytes storage;
      Bytes out(66);
      const SourceLines in = lines_of(values, Encoding::kBF16, 64, storage);
      Loss loss;
      Bytes scales(8);
      EXPECT_FALSE(encode_fp8(in, {40}, {{out.data()}}, scales.data(), &loss));
    }
  }
}

TEST_P(Fp8Kernels, DecodesEveryFp8CodeInBlocksOfAnyWidth) {
  Bytes codes(300);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<std::byte>(i);
  std::vector<float> scales(301);
  std::iota(scales.begin(), scales.end(), 0.3F);
  for (const int64_t width : {1, 7, 40, 128}) {
    std::array<Bytes, 2> out{Bytes(1202), Bytes(1202)};
    decode_fp8({codes, scales.data(), width}, &out[0][1]);
    scalar::decode_fp8({codes, scales.data(), width}, &out[1][1]);
    ASSERT_EQ(out[0], out[1]) << width;
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Fp8Kernels,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), target_label);

}  // namespace
}  // namespace reloom
