#pragma once

#include "models/modules/moe.h"

// The shared expert stands beside the routed ones: each has a norm before it and a norm after it.
// The router has a norm of its own too, and each expert's weight has a factor.
namespace reloom::modules {

const Module& side_by_side();

}  // namespace reloom::modules
