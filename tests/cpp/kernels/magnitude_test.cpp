#include "kernels/magnitude.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "base/error.h"
#include "kernels/every_target.h"

namespace reloom {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Case {
  DType dtype;
  std::uint32_t others;
  std::uint32_t bits;
  float magnitude;
};

class Magnitude : public EveryTarget {};
INSTANTIATE_TEST_SUITE_P(, Magnitude, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

TEST_P(Magnitude, FindsTheLargestAtEveryPosition) {
  constexpr size_t kCount = 301;
  for (const auto& [dtype, others, bits, magnitude] : {
           Case{DType::kBF16, 0x3F80, 0xC040, 3},
           Case{DType::kBF16, 0xFF7F, 0x7F80, kInfinity},
           Case{DType::kBF16, 0x7F80, 0xFF81, kNan},
           Case{DType::kF16, 0x8001, 0x0003, 0x3p-24F},
           Case{DType::kF16, 0x3C00, 0xFBFF, 65504},
           Case{DType::kF16, 0x7BFF, 0xFC00, kInfinity},
           Case{DType::kF16, 0xFC00, 0x7C01, kNan},
           Case{DType::kF32, 0x3F80FFFF, 0xC0400000, 3},
           Case{DType::kF32, 0x7F7FFFFF, 0xFF800000, kInfinity},
           Case{DType::kF32, 0x7F800000, 0xFFC00000, kNan},
       }) {
    const auto size = static_cast<size_t>(size_of(dtype));
    std::vector<std::byte> bytes(1 + kCount * size);  // Misaligned.
    for (size_t position = 0; position < kCount; ++position) {
      for (size_t i = 0; i < kCount; ++i) {
        std::memcpy(&bytes[1 + i * size], i == position ? &bits : &others, size);
      }
      const float found = largest_magnitude(std::span(bytes).subspan(1), dtype);
      ASSERT_TRUE(std::isnan(magnitude) ? std::isnan(found) : found == magnitude)
          << found << " for " << bits << " at " << position;
    }
  }
}

TEST_P(Magnitude, TakesOnlyWholeWeights) {
  const std::vector<std::byte> bytes(3);
  EXPECT_EQ(largest_magnitude({}, DType::kF32), 0);
  EXPECT_THROW(largest_magnitude(bytes, DType::kBF16), Error);
  EXPECT_THROW(largest_magnitude(bytes, DType::kU8), Error);
}

}  // namespace
}  // namespace reloom
