#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace reloom {

// Each is a regular expression, read as Python reads it or refused. A test that would backtrack for
// too long throws Error.
using NameTest = std::function<bool(const std::string& name)>;
NameTest match_whole(const std::string& pattern);
NameTest match_end(const std::string& pattern);  // A name's last parts.

// The values of the patterns that match a module or parameter, or else the default. Each is there
// once.
using Patterned = std::function<std::vector<double>(const std::string& name)>;

// As in PEFT, a key is a regular expression for a name's last parts.
Patterned match_patterns(const std::map<std::string, double>& patterns, double otherwise);

}  // namespace reloom
