#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/expression.h"

namespace reloom {

// Each is a regular expression, as Python reads it.
NameTest match_whole(const std::string& pattern);
NameTest match_end(const std::string& pattern);  // A name's last parts.

// The values of the patterns that match a module or parameter, or else the default. Each is there
// once.
using Patterned = std::function<std::vector<double>(const std::string& name)>;

// As in PEFT, a key is a regular expression for a name's last parts.
Patterned match_patterns(const std::map<std::string, double>& patterns, double otherwise);

}  // namespace reloom
