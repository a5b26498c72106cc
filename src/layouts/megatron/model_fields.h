#pragma once

#include "base/json_fwd.h"
#include "layouts/megatron/launch.h"

namespace reloom {

// The model as the fields of TransformerConfig and GPTModel, named as Megatron-Bridge's provider
// names them. Flags and run_config.yaml are both written from these. Features that the model does
// not use have no field, and functions and dtypes are left to the caller.
Json megatron_model_fields(const Architecture& architecture, const MegatronLaunch& launch);

}  // namespace reloom
