#pragma once

#include <array>
#include <span>

#include "verify/quantized.h"

namespace reloom {

// Before they quantize, AWQ and SmoothQuant divide each output of a norm or a matrix by a factor,
// and multiply the columns that take it by the same. This explains the pairs that are left in each
// layer where such factors cancel, and account for all of them.
void find_folding(const std::array<CheckedReader*, 2>& readers,
                  std::span<const ParameterPair> pairs, std::span<const Difference> differences,
                  std::span<Quantizing> found, Runner& runner);

}  // namespace reloom
