#include "kernels/reductions.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "kernels/every_target.h"
#include "kernels/scalar_reductions.h"

namespace reloom {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::array<DType, 2> kDTypes = {DType::kBF16, DType::kF32};
constexpr std::array<int64_t, 9> kCounts = {0, 1, 7, 8, 31, 32, 65, 1000, 16384 + 77};

// Misaligned, and ending where its memory does. bf16 is cut, not rounded.
class Stored {
 public:
  Stored(const std::vector<float>& numbers, DType dtype) : dtype_(dtype) {
    const auto size = static_cast<size_t>(size_of(dtype));
    bytes_.resize(1 + numbers.size() * size);
    for (size_t i = 0; i < numbers.size(); ++i) {
      const auto bits = std::bit_cast<std::uint32_t>(numbers[i]) >> (32 - 8 * size);
      std::memcpy(&bytes_[1 + i * size], &bits, size);
    }
  }
  [[nodiscard]] Values values() const {
    return {bytes_.data() + 1, (std::ssize(bytes_) - 1) / size_of(dtype_), dtype_};
  }

 private:
  DType dtype_;
  std::vector<std::byte> bytes_;
};

class Reductions : public EveryTarget {
 protected:
  std::vector<float> normal(int64_t count, float mean = 0, float deviation = 1) {
    std::normal_distribution<float> draw(mean, deviation);
    std::vector<float> numbers(static_cast<size_t>(count));
    for (float& number : numbers) number = draw(random_);
    return numbers;
  }

  std::vector<float> with_oddities(std::vector<float> numbers) {
    for (const float oddity : {0.F, -0.F, kNan, -kNan, kInfinity, -kInfinity, 1e-39F, 3e38F}) {
      if (!numbers.empty()) numbers[random_() % numbers.size()] = oddity;
    }
    return numbers;
  }

  static ByParity<Contrast> contrast(const std::vector<float>& x, const std::vector<float>& y,
                                     DType dtype = DType::kF32) {
    const Stored first(x, dtype);
    const Stored second(y, dtype);
    const ByParity<Contrast> found = contrast_values(first.values(), second.values());
    const ByParity<Contrast> twin = scalar::contrast_values(first.values(), second.values());
    for (size_t p = 0; p < 2; ++p) {
      EXPECT_EQ(found[p].count, twin[p].count);
      EXPECT_EQ(found[p].largest, twin[p].largest);
      EXPECT_EQ(found[p].non_finite, twin[p].non_finite);
      EXPECT_EQ(found[p].moments.count, twin[p].moments.count);
      EXPECT_NEAR(found[p].moments.correlation(), twin[p].moments.correlation(), 1e-4);
    }
    return found;
  }

 private:
  std::mt19937 random_{1};
};

TEST_P(Reductions, AgreeWithTheirTwins) {
  for (const DType dtype : kDTypes) {
    for (const int64_t count : kCounts) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << " x " << count);
      const std::vector<float> x = normal(count);
      std::vector<float> y = normal(count);
      for (size_t i = 0; i < y.size(); i += 3) y[i] = x[i];
      contrast(x, y, dtype);
      contrast(with_oddities(x), with_oddities(y), dtype);

      const Stored odd(with_oddities(x), dtype);
      EXPECT_EQ(count_values(odd.values()), scalar::count_values(odd.values()));
      for (const Indices& indices : {Indices{{0, 1}, 2}, {{0xFFFFFFF0, 0xFFFFFFF0}, 2880}}) {
        EXPECT_EQ(hash_values(odd.values(), indices), scalar::hash_values(odd.values(), indices));
      }
    }
  }
}

TEST_P(Reductions, ContrastKnowsWhatIsEqual) {
  std::vector<float> x = normal(128);
  x[0] = x[2] = 0;
  std::vector<float> y = x;
  y[0] = -0.F;
  y[2] = 1e-45F;
  x[5] = 1;
  y[5] = 3.5;
  auto found = contrast(x, y);
  EXPECT_EQ(found[0].count, 1);
  EXPECT_EQ(found[1].count, 1);
  EXPECT_EQ(found[1].largest, 2.5);

  x[7] = kNan;
  y[7] = -kNan;
  x[9] = y[9] = y[11] = kInfinity;
  found = contrast(x, y);
  EXPECT_EQ(found[1].count, 2);
  EXPECT_EQ(found[1].largest, 2.5);
  EXPECT_EQ(found[1].non_finite, (std::array<int64_t, 2>{0, 1}));
  EXPECT_EQ(found[1].moments.count, 61);
}

TEST_P(Reductions, CorrelationHoldsAtAnyScaleAndMean) {
  for (const auto& [mean, deviation] :
       {std::pair{0.F, 1.F}, {1000.F, 0.1F}, {0.F, 1e-25F}, {0.F, 1e25F}}) {
    const std::vector<float> x = normal(40'000, mean, deviation);
    std::vector<float> y = normal(40'000, 0, deviation * 0.75F);
    for (size_t i = 0; i < y.size(); ++i) y[i] = i % 2 == 0 ? y[i] + x[i] : -x[i];
    const auto [even, odd] = contrast(x, y);
    EXPECT_NEAR(even.moments.correlation(), 0.8, 0.01) << deviation;
    EXPECT_NEAR(odd.moments.correlation(), -1, 1e-5) << deviation;
  }
}

TEST_P(Reductions, AConstantSideHasNoCorrelation) {
  auto [even, odd] = contrast(normal(40'001), std::vector<float>(40'001, 0.1F));
  EXPECT_EQ((even += odd).moments.correlation(), 0);
}

TEST_P(Reductions, CensusCountsEachParity) {
  for (const DType dtype : kDTypes) {
    std::vector<float> numbers(99, -0.F);
    numbers[4] = 1e-39F;
    numbers[6] = 3e38F;
    numbers[9] = kNan;
    numbers[97] = -kInfinity;
    EXPECT_EQ(count_values(Stored(numbers, dtype).values()),
              (ByParity<Census>{{{0, 2, 1}, {2, 2, 0}}}));
  }
}

TEST_P(Reductions, OneValueAnywhereEndsSameAndOrdinary) {
  const auto both_twins = [](const Stored& a, const Stored& b) {
    const bool found = same_and_ordinary(a.values(), b.values());
    EXPECT_EQ(found, scalar::same_and_ordinary(a.values(), b.values()));
    return found;
  };
  for (const DType dtype : kDTypes) {
    std::vector<float> numbers = normal(1111);
    numbers[3] = -std::nextafter(kHuge, 0.F);
    const Stored plain(numbers, dtype);
    EXPECT_TRUE(both_twins(plain, plain));
    for (const size_t place : {0, 1, 510, 1023, 1024, 1110}) {
      for (const float value : {77.F, kHuge, -kHuge, kInfinity, -kNan}) {
        std::vector<float> changed = numbers;
        changed[place] = value;
        const Stored odd(changed, dtype);
        EXPECT_FALSE(both_twins(plain, odd)) << place;
        EXPECT_EQ(both_twins(odd, odd), value == 77) << place << ' ' << value;
      }
    }
  }
}

// The table in docs/fingerprint.md.
TEST_P(Reductions, HashesAreTheDocumentedOnes) {
  struct Vector {
    std::uint64_t index;
    float value;
    std::uint64_t hash;
  };
  for (const auto& [index, value, hash] :
       std::vector<Vector>{{0, 0.F, 0xf19fd4412ce30b0b},
                           {0, -0.F, 0xf19fd4412ce30b0b},
                           {0, 1.F, 0xebbb6931ad6b955c},
                           {1, 1.F, 0x25556677ae83c995},
                           {2, -kNan, 0xa49085f609db4771},
                           {4294967296, -1.5F, 0x1e9e240f1fc95160},
                           {4398046511103, 1e-45F, 0xb4627f17f6cf8e3e}}) {
    // With a step of 0, every lane and the tail compute the same hash.
    const Stored stored(std::vector(66, value), DType::kF32);
    EXPECT_EQ(hash_values(stored.values(), {{index, index}, 0})[1], 33 * hash) << index;
  }
}

INSTANTIATE_TEST_SUITE_P(, Reductions, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         target_label);

}  // namespace
}  // namespace reloom
