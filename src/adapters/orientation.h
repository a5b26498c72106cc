#pragma once

#include <span>
#include <string>

#include "adapters/adapter_tensors.h"
#include "adapters/live_names.h"
#include "base/json_fwd.h"

namespace reloom {

// The lora_A and lora_B of one tensor of a carried model.
struct LoraProduct {
  std::string module;
  std::string key;  // What the config's patterns name: the module, or one of its parameters.
  AdapterTensors::Pair factors;
  LiveTensor target;
};

// Whether lora_A runs along the tensor's last axis, and lora_B along the one before. PEFT goes by
// the module's class, which no file records. Factors of two lengths fit a matrix in one way alone,
// and so show it for their like; a square matrix that nothing speaks for is an error.
bool a_runs_along_last_axis(const LoraProduct& product, std::span<const LoraProduct> all,
                            const AdapterSettings& settings, const Json& config);

}  // namespace reloom
