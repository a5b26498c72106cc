#pragma once

#include <cstdint>
#include <optional>

#include "base/json_fwd.h"
#include "models/architecture.h"

namespace reloom {

// Reads `rope_theta` with `rope_scaling`, or `rope_parameters`, giving each the precedence that
// transformers 5 does. `default_theta` and `default_rope`, from a family's defaults, stand in for
// what is absent.
Rope read_rope(const Json& config, std::int64_t max_positions);

// `partial_rotary_factor`, if the config states it.
std::optional<double> read_rotary_share(const Json& config);

// How many values of a head that share leaves alone, rounded as in transformers and Megatron.
std::int64_t unrotated_dim(std::int64_t head_dim, double share);
// A share that gives the architecture's.
double rotary_share(const Architecture& architecture);

// Writes the older spelling alone: transformers 4 ignores the newer one without a word.
void write_rope(const Rope& rope, Json& config);

}  // namespace reloom
