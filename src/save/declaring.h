#pragma once

#include "base/json_fwd.h"
#include "checkpoint/checkpoint.h"

// What an output's config says of its quantization.
namespace reloom {

// Whether the source's own `quantization_config` describes the layout: each parameter has the very
// codec that it came in, and nothing was added to the model.
bool keeps_quantization(const Checkpoint& checkpoint, const Layout& layout);

// Leaves the source's in `config` if that is so, and otherwise writes one from the tensors.
void declare_quantization(const Checkpoint& checkpoint, const Layout& layout, Json& config);

}  // namespace reloom
