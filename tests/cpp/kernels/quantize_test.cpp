#include "kernels/quantize.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/every_target.h"

namespace reloom {
namespace {

using Bytes = std::vector<std::byte>;

class Quantize : public EveryTarget {};

// One byte into `storage`, since lines may have any alignment.
SourceLines lines_of(const std::vector<float>& values, Encoding encoding, int64_t length,
                     Bytes& storage) {
  const int64_t size = encoding == Encoding::kF32 ? 4 : 2;
  storage.resize(values.size() * size + 1);
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&storage[1 + i * size], reinterpret_cast<const std::byte*>(&values[i]) + 4 - size,
                size);
  }
  return {encoding, {{&storage[1]}, length * size}, {}, std::ssize(values) / length, length};
}

std::vector<float> every_encodable_bf16() {
  std::vector<float> values;
  for (std::int32_t bits = 0; bits < scalar::kUnencodable; bits += 1 << 16) {
    values.insert(values.end(), {std::bit_cast<float>(bits), -std::bit_cast<float>(bits)});
  }
  return values;
}

// Each value near others up to `reach` places away, and with any low bits that f32 has.
std::vector<float> mingled(size_t reach) {
  std::mt19937 random(reach);
  std::vector<float> values = every_encodable_bf16();
  for (size_t i = 0; i + reach < values.size(); ++i) {
    std::swap(values[i], values[i + random() % reach]);
    if (i % 3 == 0)
      values[i] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(values[i]) |
                                       static_cast<std::uint32_t>(random() % 3));
  }
  return values;
}

TEST_P(Quantize, Mxfp4EqualsItsTwin) {
  for (const Encoding encoding : {Encoding::kBF16, Encoding::kF32}) {
    for (const size_t reach : {1, 1000}) {
      Bytes storage;
      const SourceLines in = lines_of(mingled(reach), encoding, 64, storage);
      std::array<Bytes, 2> out{Bytes(in.count * 34), Bytes(in.count * 34)};
      Loss loss;
      ASSERT_TRUE(encode_mxfp4(in, {{out[0].data()}, 34}, {{&out[0][32]}, 34}, loss));
      ASSERT_TRUE(scalar::encode_mxfp4(in, {{out[1].data()}, 34}, {{&out[1][32]}, 34}, loss));
      ASSERT_EQ(out[0], out[1]) << reach;
    }
  }
}

TEST_P(Quantize, Fp8EqualsItsTwinOnRaggedBlocks) {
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

TEST_P(Quantize, Fp8EqualsItsTwinOnEveryFractionUnderEveryScale) {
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

TEST_P(Quantize, RefusesWhatWouldNotDecode) {
  for (const float bad : {NAN, -INFINITY, std::bit_cast<float>(scalar::kUnencodable)}) {
    for (size_t place = 0; place < 64; ++place) {
      std::vector<float> values(64, 1);
      values[place] = bad;
      Bytes storage;
      Bytes out(66);
      const SourceLines in = lines_of(values, Encoding::kBF16, 64, storage);
      Loss loss;
      Bytes scales(8);
      EXPECT_FALSE(encode_mxfp4(in, {{out.data()}}, {{&out[64]}}, loss));
      EXPECT_FALSE(encode_fp8(in, {40}, {{out.data()}}, scales.data(), &loss));
    }
  }
}

TEST_P(Quantize, DecodesEveryFp8CodeInBlocksOfAnyWidth) {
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

TEST_P(Quantize, SumsTheLossAndTheSurvival) {
  std::vector<float> values(32, 2.5F);
  values[0] = 6;
  Bytes storage;
  Bytes out(17);
  Loss loss;
  ASSERT_TRUE(encode_mxfp4(lines_of(values, Encoding::kF32, 32, storage), {{out.data()}},
                           {{&out[16]}}, loss));
  EXPECT_EQ(std::pair(loss.values, loss.errors), std::pair(36 + 31 * 6.25, 31 * 0.25));

  Survival sums;
  add_survival(std::vector<float>(37, 1), std::vector<float>(37, 3).data(),
               std::vector<float>(37, 1.5F).data(), sums);
  EXPECT_EQ(std::pair(sums.update, sums.left), std::pair(37 * 4.0, 37.0));
}

INSTANTIATE_TEST_SUITE_P(Targets, Quantize, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
