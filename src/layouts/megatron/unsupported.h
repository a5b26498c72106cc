#pragma once

#include <span>

#include "base/json_fwd.h"
#include "models/module.h"

namespace reloom {

// Throws, naming each, if Megatron's fields turn on anything that changes the parameters or the
// maths, unless one of the modules claims that field, by reading a setting from it.
void refuse_unclaimed_fields(const Json& fields, std::span<const Module* const> modules);

}  // namespace reloom
