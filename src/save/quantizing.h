#pragma once

#include "base/json_fwd.h"
#include "checkpoint/checkpoint.h"
#include "models/quantization.h"
#include "plan/output_tensor.h"
#include "reloom/reloom.h"

namespace reloom {

// Which of a target's tensors are quantized, and what its config says of that.

// From the target's `quant` and `dtype`. `holds_blocks` says whether its layout can be quantized.
std::optional<Quantization> choose_quantization(const Checkpoint& checkpoint, const Target& target,
                                                bool holds_blocks);

// Gives scales to the matrices of an unfused Hugging Face layout: to those that the source has in
// FP8, or with `all` to every projection.
void mark_fp8(const Source& source, bool all, Layout& layout);

// Whether the source's config promises such scales. Encoding then keeps to them, so that values
// which did not change keep their place on the grid.
bool has_power_of_two_scales(const Checkpoint& checkpoint);

Json quantization_config(const Checkpoint& checkpoint, const Quantization& quantization,
                         std::span<const OutputTensor> tensors);

// One line for each kind of parameter.
std::vector<std::string> quantization_notes(std::span<const QuantizationError> errors);

}  // namespace reloom
