#pragma once

#include <vector>

#include "reloom/reloom.h"
#include "verify/compare.h"

namespace reloom {

struct Pairing {
  std::vector<ParameterPair> pairs;
  std::vector<Finding> findings;  // Of the parameters that have no counterpart.
  // Both hold the same parameters in the same shapes, multi-token prediction aside.
  bool alike = true;
};

// Finds each parameter's counterpart. Multi-token prediction that only one side has is `set_aside`,
// and its values are checked alone.
Pairing pair_parameters(CheckedReader& first, CheckedReader& second, Runner& runner);

}  // namespace reloom
