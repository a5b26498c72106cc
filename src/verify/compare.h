#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/runner.h"
#include "plan/checked_reader.h"

namespace reloom {

// A parameter that two models share, by its index in each.
struct ParameterPair {
  size_t first = 0;
  size_t second = 0;
};

// How far apart a parameter's values are. Zeros of either sign are equal, and so are all NaNs.
struct Difference {
  int64_t count = 0;
  double largest = 0;                   // Among finite differences.
  std::array<int64_t, 2> non_finite{};  // On each side, among the values that differ.
  // Of the tiles that differ, each within one expert, and leaving out values that are not finite.
  double lowest_correlation = 1;
  // Set if every value on one side is the other side's, rounded to this dtype.
  std::optional<DType> rounded_to{};
};

// Reads both sources in whatever arrangement costs least. Each pair has one shape.
std::vector<Difference> compare_values(CheckedReader& first, CheckedReader& second,
                                       std::span<const ParameterPair> pairs, Runner& runner);

}  // namespace reloom
