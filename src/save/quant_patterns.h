#pragma once

#include <vector>

#include "checkpoint/checkpoint.h"
#include "reloom/options.h"

namespace reloom {

// For each parameter, whether `--quant SCHEME` applies to it: a family's projections, or those of a
// carried model's matrices that the user names, less the user's exceptions. Patterns are matched
// against the modules of `layout`. It is an error if one has no effect, or if loaders could not
// take the result.
std::vector<bool> choose_quantized(const Checkpoint& checkpoint, const Layout& layout,
                                   const Target& target);

}  // namespace reloom
