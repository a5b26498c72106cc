#pragma once

#include "base/json_fwd.h"
#include "models/settings.h"

namespace reloom {

// Throws, naming each, if Megatron's fields turn on anything that changes the parameters or the
// maths, unless one of its modules claims that field. `family` is null until it is known.
void refuse_unclaimed_fields(const Json& fields, const Family* family);

// Whether they turn on something that only a module of this family claims, and nothing unclaimed.
bool has_own_switches(const Json& fields, const Family& family);

}  // namespace reloom
