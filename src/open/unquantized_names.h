#pragma once

#include <functional>
#include <set>
#include <string>

#include "base/json_fwd.h"

namespace reloom {

using NameSet = std::set<std::string, std::less<>>;

// The names that a folder's tensors would have if it were not quantized: one for all the planes of
// a tensor, in any dialect, and none for scales of activations. `config` is the folder's.
NameSet unquantized_names(NameSet names, const Json& config);

}  // namespace reloom
