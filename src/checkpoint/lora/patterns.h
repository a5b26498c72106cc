#pragma once

#include <map>
#include <string>

#include "checkpoint/lora/settings.h"

namespace reloom {

// As in PEFT, a key is a regular expression for a name's last parts.
Patterned match_patterns(const std::map<std::string, double>& patterns, double otherwise);

}  // namespace reloom
