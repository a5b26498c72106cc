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

// Whether those have a cause for the parameter of a finding that only reports its extreme values.
bool is_explained_by(std::span<const Finding> scales, const Finding& finding);

}  // namespace reloom
