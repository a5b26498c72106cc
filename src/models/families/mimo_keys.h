#pragma once

#include <string>

#include "models/families/rows.h"

namespace reloom {

// MiMo-V2-Flash's config has two spellings: the makers', which engines and Megatron-Bridge read,
// and transformers'. Either is read, and both are written. `rows` read and write transformers'.
ConfigRow in_both_spellings(const std::vector<ConfigRow>& rows);

// For Family::beyond.
std::string beyond_mimo(const Json& config);

}  // namespace reloom
