#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/output_tensor.h"

namespace reloom {

// What each parameter's values are rounded to on the way out. Empty for one that is not measured.
using Roundings = std::vector<std::optional<Format>>;

Roundings roundings_of(const Model& model, std::span<const OutputTensor> tensors);

}  // namespace reloom
