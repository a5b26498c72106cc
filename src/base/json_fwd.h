#pragma once

#include <nlohmann/json_fwd.hpp>

namespace reloom {

// Keys are sorted, which keeps look-ups logarithmic and output reproducible.
using Json = nlohmann::json;

}  // namespace reloom
