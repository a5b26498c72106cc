#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "reloom/reloom.h"
#include "verify/compare.h"

// Tensors that are no bf16, f16 or f32: integers, FP8 codes and the like. They are taken as bytes.
// Each function reads every value, and so checks every CRC.
namespace reloom {

// Those that are not missing.
std::vector<size_t> opaque_parameters(const Source& source);

// Finds NaN, in the dtypes that have one.
std::vector<Finding> check_opaque(CheckedReader& reader, std::span<const size_t> parameters,
                                  Runner& runner);

// Each pair has one dtype and shape.
std::vector<Finding> compare_opaque(CheckedReader& first, CheckedReader& second,
                                    std::span<const ParameterPair> pairs, Runner& runner);

// In the order given.
std::vector<std::uint64_t> digest_opaque(CheckedReader& reader, std::span<const size_t> parameters,
                                         Runner& runner);

}  // namespace reloom
