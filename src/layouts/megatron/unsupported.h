#pragma once

#include <string_view>

#include "base/json_fwd.h"

namespace reloom {

// Throws, naming each, if Megatron's settings (`args` or a model config) turn on anything that
// changes the parameters or the maths in a way that Architecture cannot express.
void refuse_unsupported_settings(const Json& settings);

// The same error for one setting. `feature` says what it turns on.
[[noreturn]] void refuse_setting(std::string_view name, const Json& value,
                                 std::string_view feature);

}  // namespace reloom
