#pragma once

#include "codecs/format.h"

// Codecs that the product does not have, written as one that it gains would be. Each call registers
// them all, once.
namespace reloom {

// Asymmetric INT4 by groups of 16, in compressed-tensors' four planes: codes packed along a row,
// scales, zero points packed down a column, and the matrix's shape. Its config can hold others'.
CodecPtr int4_codec();

// INT8 under one scale for a matrix and those that an engine fuses with it.
CodecPtr global_codec();

// Read only, with GPTQ's planes: [in / 8, out] codes, [in / 16, out] scales and each column's
// group.
CodecPtr reordered_codec();

}  // namespace reloom
