// What each value becomes, judged by arithmetic in double precision.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/every_target.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace reloom {
namespace {

using std::int64_t;
using std::uint32_t;
using Bits = std::vector<uint32_t>;

constexpr std::array kDTypes = {DType::kBF16, DType::kF16, DType::kF32};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Format {
  explicit Format(DType dtype)
      : width(static_cast<int>(size_of(dtype)) * 8),
        bias(dtype == DType::kF16 ? 15 : 127),
        fraction(width - (dtype == DType::kF16 ? 6 : 9)) {}

  [[nodiscard]] double value_of(uint32_t bits) const {
    const double sign = (bits >> (width - 1)) != 0 ? -1 : 1;
    const int exponent = static_cast<int>(bits >> fraction) & (2 * bias + 1);
    const double part = std::ldexp(bits % (1U << fraction), -fraction);
    if (exponent == 2 * bias + 1) return part == 0 ? sign * kInfinity : std::nan("");
    return sign * std::ldexp(exponent == 0 ? part : 1 + part, std::max(exponent, 1) - bias);
  }

  [[nodiscard]] double nearest(double value) const {
    if (!std::isfinite(value) || value == 0) return value;
    const int unit = std::max(std::ilogb(value), 1 - bias) - fraction;
    const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
    return std::abs(rounded) < std::ldexp(1, bias + 1) ? rounded : value * kInfinity;
  }

  int width;
  int bias;
  int fraction;
};

struct Converted {
  Bits bits;
  bool fits;
  bool operator==(const Converted&) const = default;
};

Converted convert_line(const SourceLines& in, DType to) {
  const auto size = static_cast<size_t>(size_of(to));
  Bits bits(static_cast<size_t>(in.length));
  std::vector<std::byte> out(bits.size() * size);
  const bool fits = convert_lines(in, to, {{out.data()}});
  for (size_t i = 0; i < bits.size(); ++i) std::memcpy(&bits[i], &out[i * size], size);
  return {bits, fits};
}

Converted cast(const Bits& bits, DType from, DType to) {
  const auto size = static_cast<size_t>(size_of(from));
  std::vector<std::byte> in(bits.size() * size);
  for (size_t i = 0; i < bits.size(); ++i) std::memcpy(&in[i * size], &bits[i], size);
  return convert_line({plain_encoding(from), {{in.data()}}, {}, 1, std::ssize(bits)}, to);
}

Converted decode(uint32_t pair, int scale, DType to) {
  std::array<std::byte, kMxfp4BlockBytes> codes{};
  codes.fill(static_cast<std::byte>(pair));
  const auto scale_byte = static_cast<std::byte>(scale);
  return convert_line({Encoding::kMxfp4, {{codes.data()}}, {{&scale_byte}}, 1, kMxfp4Block}, to);
}

testing::AssertionResult is_nearest(const Converted& found, const std::vector<double>& exact,
                                    DType to) {
  const Format format(to);
  bool fits = true;
  for (size_t i = 0; i < exact.size(); ++i) {
    const double expected = format.nearest(exact[i]);
    const double value = format.value_of(found.bits[i]);
    const bool same = value == expected && std::signbit(value) == std::signbit(expected);
    if (std::isnan(expected) ? !std::isnan(value) : !same) {
      return testing::AssertionFailure() << "value " << i << ", " << exact[i] << ", became "
                                         << value << " in " << name_of(to) << ", not " << expected;
    }
    fits &= std::isinf(expected) == std::isinf(exact[i]);
  }
  if (found.fits == fits) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "wrong overflow flag for " << name_of(to);
}

void expect_nearest_casts(const Bits& bits, DType from) {
  const Format format(from);
  std::vector<double> exact;
  for (const uint32_t value : bits) exact.push_back(format.value_of(value));
  for (const DType to : kDTypes) EXPECT_TRUE(is_nearest(cast(bits, from, to), exact, to));
  EXPECT_TRUE(cast(bits, from, from).bits == bits) << "a copy keeps even a NaN's bits";
}

Bits every_half() {
  Bits bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  return bits;
}

// For each sign and exponent, ties at every bit (to an even and an odd neighbour) and values next
// to them.
Bits f32_ties() {
  Bits bits;
  for (uint32_t top = 0; top < 512; ++top) {
    for (uint32_t half = 1; half < (1U << 23); half *= 2) {
      for (const uint32_t tie : {half, 3 * half, (1U << 23) - half}) {
        for (const uint32_t fraction : {tie - 1, tie, tie + 1}) {
          bits.push_back(top << 23 | (fraction & 0x7FFFFF));
        }
      }
    }
  }
  return bits;
}

using Values = EveryTarget;

TEST_P(Values, EveryBF16) { expect_nearest_casts(every_half(), DType::kBF16); }

TEST_P(Values, EveryF16) { expect_nearest_casts(every_half(), DType::kF16); }

TEST_P(Values, F32Ties) { expect_nearest_casts(f32_ties(), DType::kF32); }

// A line whose results are all finite takes a shorter way to bf16.
TEST_P(Values, F32TiesThatStayFinite) {
  Bits bits = f32_ties();
  std::erase_if(bits, [](uint32_t value) { return (value & 0x7FFFFFFF) >= 0x7F7F8000; });
  expect_nearest_casts(bits, DType::kF32);
}

TEST_P(Values, RandomF32) {
  std::mt19937 random(1);
  Bits bits(100'003);
  std::ranges::generate(bits, random);
  expect_nearest_casts(bits, DType::kF32);
}

TEST_P(Values, OverflowIsSeenAtAnyPosition) {
  struct Case {
    DType from, to;
    uint32_t bits;
    bool fits;
  };
  for (const Case& test : std::initializer_list<Case>{
           {DType::kF32, DType::kBF16, 0x7F7F7FFF, true},
           {DType::kF32, DType::kBF16, 0xFF7F8000, false},
           {DType::kF32, DType::kBF16, 0xFF800000, true},  // Infinite already.
           {DType::kF32, DType::kBF16, 0x7F800001, true},  // NaN.
           {DType::kF32, DType::kF16, 0x477FEFFF, true},
           {DType::kF32, DType::kF16, 0x477FF000, false},  // 65520.
           {DType::kF32, DType::kF16, 0x7F800000, true},
           {DType::kF32, DType::kF16, 0xFFFFFFFF, true},
           {DType::kBF16, DType::kF16, 0x477F, true},
           {DType::kBF16, DType::kF16, 0xC780, false},
           {DType::kF16, DType::kBF16, 0x7BFF, true},
           {DType::kF16, DType::kBF16, 0x7C00, true},
       }) {
    for (size_t position = 0; position < 35; ++position) {
      Bits bits(35);
      bits[position] = test.bits;
      ASSERT_EQ(cast(bits, test.from, test.to).fits, test.fits) << test.bits << " at " << position;
    }
  }
}

TEST_P(Values, EveryMxfp4CodeAndScale) {
  constexpr std::array<double, 16> kElements = {0.0,  0.5,  1,  1.5,  2,  3,  4,  6,
                                                -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Format decoded(DType::kBF16);
  for (int scale = 0; scale < 256; ++scale) {
    for (uint32_t code = 0; code < 16; ++code) {
      const double value = decoded.nearest(std::ldexp(kElements[code], scale - 127));
      for (const DType to : kDTypes) {
        ASSERT_TRUE(is_nearest(decode(code * 0x11, scale, to), std::vector(kMxfp4Block, value), to))
            << "code " << code << ", scale " << scale;
      }
    }
  }
}

TEST_P(Values, Mxfp4LowNibbleComesFirst) {
  const Bits bits = decode(0x21, 127, DType::kBF16).bits;
  EXPECT_EQ(Format(DType::kBF16).value_of(bits[0]), 0.5);
  EXPECT_EQ(Format(DType::kBF16).value_of(bits[1]), 1.0);
}

#ifdef __SSE2__
TEST_P(Values, FloatingPointModeHasNoSay) {
  const auto convert_all = [] {
    std::vector<Converted> results;
    for (const DType to : kDTypes) {
      results.push_back(cast(every_half(), DType::kBF16, to));
      results.push_back(cast(every_half(), DType::kF16, to));
      results.push_back(cast(f32_ties(), DType::kF32, to));
      results.push_back(decode(0x31, 0, to));
    }
    return results;
  };
  constexpr unsigned kDenormalsAreZero = 0x40;
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kDenormalsAreZero | _MM_FLUSH_ZERO_ON | _MM_ROUND_UP);
  const auto flushed = convert_all();
  _mm_setcsr(mode);
  EXPECT_TRUE(flushed == convert_all());
}
#endif

INSTANTIATE_TEST_SUITE_P(, Values, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
