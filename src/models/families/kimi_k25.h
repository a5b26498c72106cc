#pragma once

#include <string>

#include "models/family.h"

namespace reloom::family {

ConfigRow kimi_outer_keys();
std::string beyond_kimi_k25(const Json& config);
// For Megatron-Bridge's provider.
void add_kimi_tokens(const Json& config, Json& model);

}  // namespace reloom::family
