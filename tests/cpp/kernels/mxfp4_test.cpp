#include "kernels/mxfp4.h"

#include <bit>
#include <cmath>
#include <vector>

#include "kernels/encoder_inputs.h"
#include "kernels/every_target.h"

namespace reloom {
namespace {

class Mxfp4Kernels : public EveryTarget {};

TEST_P(Mxfp4Kernels, Mxfp4EqualsItsTwin) {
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

TEST_P(Mxfp4Kernels, RefusesWhatWouldNotDecode) {
  for (const float bad : {NAN, -INFINITY, std::bit_cast<float>(scalar::kUnencodable)}) {
    for (size_t place = 0; place < 64; ++place) {
      std::vector<float> values(64, 1);
      values[place] = bad;
      Bytes storage;
      Bytes out(66);
      const SourceLines in = lines_of(values, Encoding::kBF16, 64, storage);
      Loss loss;
      EXPECT_FALSE(encode_mxfp4(in, {{out.data()}}, {{&out[64]}}, loss));
    }
  }
}

TEST_P(Mxfp4Kernels, SumsTheLoss) {
  std::vector<float> values(32, 2.5F);
  values[0] = 6;
  Bytes storage;
  Bytes out(17);
  Loss loss;
  ASSERT_TRUE(encode_mxfp4(lines_of(values, Encoding::kF32, 32, storage), {{out.data()}},
                           {{&out[16]}}, loss));
  EXPECT_EQ(std::pair(loss.values, loss.errors), std::pair(36 + 31 * 6.25, 31 * 0.25));
}

INSTANTIATE_TEST_SUITE_P(Targets, Mxfp4Kernels,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), target_label);

}  // namespace
}  // namespace reloom
