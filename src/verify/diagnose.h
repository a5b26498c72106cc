#pragma once

#include <optional>
#include <vector>

#include "base/runner.h"
#include "reloom/reloom.h"
#include "verify/matching.h"
#include "verify/miscoding.h"

namespace reloom {

struct Diagnosis {
  std::vector<Finding> findings;
  // By parameter of the first model. Empty where there was nothing to look into.
  std::vector<std::optional<ParameterMatch>> matches;
  // Both hold all the same parameters, in the same shapes.
  bool alike = true;
  // Some matrix is the other side's, quantized.
  bool quantized = false;
  bool coarse = false;                // One that every token passes through, to fewer than 8 bits.
  std::vector<Miscoding> miscodings;  // They are among the findings.
};

enum class Search : std::uint8_t {
  kQuick,     // Takes a matrix that is close to its twin to be arranged alike.
  kThorough,  // Also notices where another arrangement would fit just as well.
};

// Compares every value, and names the cause of each difference. Faults are described as the first
// model's, but are found whichever has them.
Diagnosis diagnose(CheckedReader& first, CheckedReader& second, Search search, Runner& runner);

}  // namespace reloom
