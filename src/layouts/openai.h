#pragma once

#include "base/json_fwd.h"
#include "layouts/layout.h"

namespace reloom {

// The `original/` folder of the GPT-OSS releases, which OpenAI's own code loads.

// Its experts are always MXFP4.
Layout openai_layout(const Model& model);

bool is_openai_config(const Json& config);
Json hf_config_from_openai(const Json& config);
// A model with a setting that this config cannot state is an error.
Json openai_config(const Model& model);

}  // namespace reloom
