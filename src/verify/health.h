#pragma once

#include <span>
#include <vector>

#include "base/runner.h"
#include "reloom/reloom.h"
#include "source/checked_reader.h"

namespace reloom {

// Reads every value, and so checks every CRC. Finds parameters that are missing or in a transposed
// shape, that hold NaN, infinity or huge values, or that are all zero, for any one expert.
// It checks scales too. In a carried model, zeros and bounds are no fault.
std::vector<Finding> check_health(CheckedReader& reader, Runner& runner);

// The same for just these parameters, which are not opaque.
std::vector<Finding> check_health(CheckedReader& reader, std::span<const size_t> parameters,
                                  Runner& runner);

}  // namespace reloom
