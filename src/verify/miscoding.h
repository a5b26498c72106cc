#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reloom/reloom.h"
#include "verify/cell_faults.h"
#include "verify/compare.h"

namespace reloom {

// A fault in how a matrix was encoded or decoded.
struct Miscoding {
  size_t pair = 0;
  Finding finding;
  size_t side = 0;
  // By the names of that side's planes. Empty if what was lost cannot be had back.
  std::map<std::string, Undo> undos{};
};

// Looks into these of the pairs. Such faults seldom spare a part of a matrix, so a corner is tried.
std::vector<Miscoding> find_miscodings(CheckedReader& first, CheckedReader& second,
                                       std::span<const ParameterPair> pairs,
                                       std::span<const size_t> suspects, Runner& runner);

// The first row or column that undoing those faults takes further from the base, as where only some
// ranks' shares had them.
std::optional<std::string> find_harm(std::span<const Miscoding> miscodings, const Source& broken,
                                     const Source& undone, const Source& base, Runner& runner);

}  // namespace reloom
