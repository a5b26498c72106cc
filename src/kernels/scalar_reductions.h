#pragma once

#include "kernels/reductions.h"

namespace reloom {

// The constants of fingerprint version 1. Stored digests depend on them, so they never change.
constexpr std::uint64_t kIndexStep = 0x9E3779B97F4A7C15;
constexpr std::uint64_t kIndexFactor = 0xD6E8FEB86659FD93;
constexpr std::array<std::uint64_t, 2> kMixFactors = {0xBF58476D1CE4E5B9, 0x94D049BB133111EB};
constexpr int kIndexShift = 32;
constexpr std::array<int, 3> kMixShifts = {30, 27, 31};
constexpr std::int32_t kCanonicalNan = 0x7FC00000;

// Plain twins of the reductions, one value at a time.
namespace scalar {

ByParity<Contrast> contrast_values(const Values& first, const Values& second);
bool same_and_ordinary(const Values& first, const Values& second);
ByParity<Census> count_values(const Values& values);
ByParity<std::uint64_t> hash_values(const Values& values, const Indices& indices);

}  // namespace scalar

// Sums of pairs from which a pivot was taken. With a pivot among the values, a large mean does not
// swamp the spread, and a constant side sums to exactly 0.
struct PivotedSums {
  double count = 0;
  std::array<double, 2> pivot{};
  std::array<double, 2> sum{};
  std::array<double, 2> squares{};
  double products = 0;

  [[nodiscard]] Moments moments() const;
};

}  // namespace reloom
