#pragma once

#include <string>
#include <vector>

#include "models/family.h"

namespace reloom::family {

ConfigRow compressed_attention_keys();
ConfigRow hashed_expert_keys();
std::string beyond_deepseek_v4(const Json& config);

Places deepseek_v4_names();
std::vector<ExpertRows> deepseek_v4_experts();

}  // namespace reloom::family
