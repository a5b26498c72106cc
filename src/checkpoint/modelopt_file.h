#pragma once

#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "checkpoint/checkpoint.h"

// ModelOpt's hf_quant_config.json. It is never copied beside tensors that Reloom decodes, but read
// into the config and written from it.
namespace reloom {

// For a folder that holds codes. Older releases say nothing in `config`, which then gets the
// file's settings as its `quantization_config`, if Reloom can decode them.
void adopt_modelopt_file(const fs::path& folder, Json& config);

// The file's text for an output with this config, if that declares encodings of ModelOpt's that
// Reloom decodes.
std::optional<std::string> modelopt_file_text(const Json& config);

}  // namespace reloom
