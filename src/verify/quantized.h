#pragma once

#include <optional>
#include <string>

#include "verify/compare.h"

namespace reloom {

// A codec's precision, such as "fp8", if one side is the other, quantized. It may have been decoded
// since. That is judged on a corner of each expert, and a high correlation in the rest.
std::optional<std::string> find_quantization(CheckedReader& first, CheckedReader& second,
                                             const ParameterPair& pair,
                                             const Difference& difference, const Runner& runner);

}  // namespace reloom
