#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"

// ModelOpt states its settings twice, in two spellings: in a file of its own, which TensorRT-LLM
// reads, and since 0.31 as the `quantization_config`, which vLLM prefers.
namespace reloom {

constexpr std::string_view kModelOptFile = "hf_quant_config.json";

// The `quant_algo` of a model or of one of its layers, in capitals.
std::string modelopt_algorithm(const Json& recipe);

// What that file holds, from either spelling. Null for settings that are not ModelOpt's.
Json modelopt_file(const Json& settings);

// The `quantization_config` that says the same as the file.
Json modelopt_config(const Json& file);

}  // namespace reloom
