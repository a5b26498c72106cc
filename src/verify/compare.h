#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "base/runner.h"
#include "kernels/reductions.h"
#include "source/checked_reader.h"

namespace reloom {

constexpr std::array<std::string_view, 2> kSides = {"first", "second"};

// A parameter that two models share, by its index in each.
struct ParameterPair {
  size_t first = 0;
  size_t second = 0;
};

// How far apart one expert's share of a parameter is. It leaves out values that are not finite.
struct ExpertDifference {
  bool differs = false;
  Moments moments;                // Of the tiles that differ.
  double lowest_correlation = 1;  // Among those tiles.

  [[nodiscard]] double correlation() const { return differs ? moments.correlation() : 1; }
};

// How far apart a parameter's values are. Zeros of either sign are equal, and so are all NaNs.
struct Difference {
  int64_t count = 0;
  double largest = 0;  // Among finite differences.
  // On each side, whether or not the other has them too.
  std::array<int64_t, 2> non_finite{};
  std::array<int64_t, 2> huge{};
  bool has_bounds = false;                  // Some such values are meant, and are not counted.
  double lowest_correlation = 1;            // Of any expert.
  std::vector<ExpertDifference> experts{};  // Empty if no value differs.
  // Set if every value on one side is the other side's, rounded to this dtype.
  std::optional<DType> rounded_to{};

  [[nodiscard]] bool is_ordinary() const {
    return !has_bounds && non_finite[0] + non_finite[1] + huge[0] + huge[1] == 0;
  }
};

// Reads both sources in whatever arrangement costs least. Each pair has one shape.
std::vector<Difference> compare_values(CheckedReader& first, CheckedReader& second,
                                       std::span<const ParameterPair> pairs, Runner& runner);

}  // namespace reloom
