#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/kernels.h"

// Plain twins of the kernels, one value at a time. They define the bits that SIMD must produce.
namespace reloom::scalar {

// Throws unless `to` is a weight dtype and MXFP4 lines are whole blocks.
void check_arguments(const SourceLines& in, DType to);

// Converts values [begin, end) of a line, and stores them from `out` on.
[[nodiscard]] bool convert_values(const SourceLines& in, std::int64_t line, std::int64_t begin,
                                  std::int64_t end, DType to, std::byte* out);

[[nodiscard]] bool convert_lines(const SourceLines& in, DType to, const Lines<std::byte>& out);
[[nodiscard]] bool transpose_lines(const SourceLines& in, DType to, const Lines<std::byte>& out);

}  // namespace reloom::scalar
