#pragma once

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
  double largest = 0;  // Among finite differences.
};

// Reads both sources once, in whatever arrangement costs least. Each pair has one shape.
std::vector<Difference> compare_values(CheckedReader& first, CheckedReader& second,
                                       std::span<const ParameterPair> pairs, Runner& runner);

}  // namespace reloom
