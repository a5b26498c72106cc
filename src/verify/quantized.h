#pragma once

#include <span>
#include <string>
#include <vector>

#include "verify/compare.h"

namespace reloom {

// Whether quantizing explains how a pair differs.
struct Quantizing {
  bool explains = false;
  int bits = 0;  // Of the narrower side.
  // If it does, how: "to int4". Otherwise any word on where a quantized side strays.
  std::string detail{};
};

// By pair. One side may be the other quantized, or both the same values quantized, and either may
// have been decoded since.
std::vector<Quantizing> find_quantizing(CheckedReader& first, CheckedReader& second,
                                        std::span<const ParameterPair> pairs,
                                        std::span<const Difference> differences, Runner& runner);

// Whether one factor is most of the difference. Levels that all move by a few percent are still the
// nearest to where they were, so no test of them would notice.
bool is_mostly_a_factor(const Moments& moments);

// The root of the mean square of the fainter side.
double typical_magnitude(const Moments& moments);

}  // namespace reloom
