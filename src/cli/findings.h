#pragma once

#include <span>
#include <string>
#include <vector>

#include "reloom/reloom.h"

namespace reloom::cli {

// Whether `repair` undoes it.
bool is_fault_of_arrangement(const Finding& finding);

// A few lines, whatever the number of layers, such as "experts.down, layers 0-23: transposed
// (layer 0: <its detail>)". Faults come first, and values that merely differ last.
std::vector<std::string> summarise(std::span<const Finding> findings);

// What `verify --json` prints.
std::string verdict_json(const Verdict& verdict);

}  // namespace reloom::cli
