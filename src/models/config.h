#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "models/architecture.h"

namespace reloom {

// Hugging Face's config.json, in the spellings of transformers 4 and 5.

// Absent settings take transformers' defaults, except sizes, which must be stated. An unsupported
// family, or a setting whose maths Architecture cannot express, is an error.
Architecture read_architecture(const Json& config);

// `base` with every setting of `architecture` written over it, spelled so that transformers 4 and
// 5 both read it right. Other keys, such as token ids, stay.
Json write_config(const Architecture& architecture, const Json& base);

struct SettingDifference {
  std::string setting;  // As config.json names it, such as "rope_theta" or "rope_scaling.factor".
  std::string first;
  std::string second;
};

// Only differences that change the parameters or the logits.
std::vector<SettingDifference> compare_settings(const Architecture& first,
                                                const Architecture& second);

}  // namespace reloom
