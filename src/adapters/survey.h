#pragma once

#include "adapters/rounding.h"
#include "base/runner.h"
#include "kernels/quantize.h"

namespace reloom {

// Estimates the sums of u * u and of (round(b + u) - round(b)) * u over the values b of `base` and
// their updates u in `merged`. The result depends on neither threads nor memory.
//
// Lines are drawn in proportion to their share of the update, which the factors show, and weighted
// back. So an update that lies in a few rows is found there, and the base is read in about a
// thousand places whatever its size. What an adapter replaces has no factors, and is read whole.
Survival survey_update(const Source& merged, const Source& base, const Roundings& roundings,
                       Runner& runner);

}  // namespace reloom
