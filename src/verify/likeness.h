#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "reloom/reloom.h"
#include "verify/compare.h"

// Tells values that training moved from values that have nothing to do with their counterparts.
namespace reloom {

// No misreading leaves a matrix this close to what it was, in every tile.
constexpr double kArrangedAlike = 0.98;

// Whether the difference in that expert's share of that pair has a name already.
using Explained = std::function<bool(const ParameterPair& pair, int64_t expert)>;

// The `unrelated` and `out_of_range` findings of each pair. A matrix that is neither close nor
// plainly unrelated is read again, row by row and column by column.
std::vector<std::vector<Finding>> find_unlike(CheckedReader& first, CheckedReader& second,
                                              std::span<const ParameterPair> pairs,
                                              std::span<const Difference> differences,
                                              const Explained& explained, Runner& runner);

// "experts 2-3; " to begin a detail with, or nothing if those are all that the parameter has.
std::string which_experts(const Parameter& parameter, std::span<const int64_t> experts);

}  // namespace reloom
