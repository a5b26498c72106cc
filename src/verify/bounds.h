#pragma once

#include <span>

#include "verify/compare.h"

namespace reloom {

// Whether infinite and huge values may be meant. A carried model stores masks and clipping bounds
// beside its weights, and only a name tells them apart.
bool may_hold_bounds(const Parameter& parameter);

// Leaves those that both sides have out of the counts. NaN is never meant.
void excuse_bounds(CheckedReader& first, CheckedReader& second,
                   std::span<const ParameterPair> pairs, std::span<Difference> differences,
                   Runner& runner);

}  // namespace reloom
