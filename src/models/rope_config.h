#pragma once

#include <cstdint>

#include "base/json_fwd.h"
#include "models/architecture.h"

namespace reloom {

// Reads `rope_theta` with `rope_scaling`, or `rope_parameters`, giving each the precedence that
// transformers 5 does. `default_theta` and `default_rope`, from a family's defaults, stand in for
// what is absent.
Rope read_rope(const Json& config, std::int64_t max_positions);

// Writes the older spelling alone: transformers 4 ignores the newer one without a word.
void write_rope(const Rope& rope, Json& config);

}  // namespace reloom
