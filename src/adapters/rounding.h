#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/output_tensor.h"

namespace reloom {

// What a parameter's values are rounded to on the way out.
struct Rounding {
  Encoding encoding = Encoding::kF32;
  Fp8Block block{1, 1};  // The values that share a scale.
  bool power_of_two_scales = false;
};

// By parameter. Empty for one that is not measured.
using Roundings = std::vector<std::optional<Rounding>>;

Roundings roundings_of(const Model& model, std::span<const OutputTensor> tensors);

// Makes rows of `columns` values, which start on whole blocks, what a reader of the output would
// find. False if the encoding cannot hold them.
[[nodiscard]] bool round_rows(const Rounding& rounding, std::span<float> values, int64_t columns);

}  // namespace reloom
