#pragma once

#include <span>
#include <vector>

#include "base/runner.h"
#include "reloom/reloom.h"
#include "source/checked_reader.h"

namespace reloom {

// What one checkpoint's scales show by themselves: those that are not finite, negative or zero,
// lost or inverted, or that differ where an engine takes one for several matrices. A parameter has
// each cause once.
std::vector<Finding> check_scales(CheckedReader& reader, Runner& runner);

// Drops the findings that only report extreme values, where those of its scales give the cause.
void drop_explained(std::span<const Finding> scales, std::vector<Finding>& findings);

}  // namespace reloom
