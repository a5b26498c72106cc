#pragma once

#include <optional>
#include <string_view>

#include "verify/compare.h"

namespace reloom {

// "mxfp4" or "fp8" if one side is the other, quantized. It may have been decoded since. That is
// judged on a corner of each expert, and a high correlation in the rest.
std::optional<std::string_view> find_quantization(CheckedReader& first, CheckedReader& second,
                                                  const ParameterPair& pair,
                                                  const Difference& difference,
                                                  const Runner& runner);

}  // namespace reloom
