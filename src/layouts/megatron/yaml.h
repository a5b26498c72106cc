#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace reloom {

// Plain scalars are typed as Python's writers mean them. Aliases are expanded, within bounds.
Json parse_yaml(std::string_view text);

// Strings are quoted, and floats spelled so that PyYAML reads them as floats.
std::string yaml_text(const Json& value);

}  // namespace reloom
