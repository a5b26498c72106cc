#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "tensor/dtype.h"
#include "tensor/encoding.h"

namespace reloom {

// Pointers may have any alignment, inputs and outputs never overlap, and nothing is read or written
// beyond the stated values. Results have the same bits on every SIMD target.

// Equally spaced lines of contiguous values. With two ways, even lines start from base[0] and odd
// ones from base[1], which is how gate and up are interleaved or parted in passing.
template <typename Byte>
struct Lines {
  std::array<Byte*, 2> base{};
  std::int64_t stride = 0;  // Bytes from a line to the next of the same way.
  int ways = 1;

  [[nodiscard]] Byte* line(std::int64_t index) const {
    return ways == 1 ? base[0] + index * stride
                     : base[static_cast<size_t>(index & 1)] + (index >> 1) * stride;
  }
};

struct SourceLines {
  Encoding encoding = Encoding::kBF16;
  Lines<const std::byte> values;
  Lines<const std::byte> scales;  // MXFP4 only. Its lines are whole blocks.
  std::int64_t count = 0;
  std::int64_t length = 0;  // Values in a line.

  // Every `step`th, from `first` on. For plain values of one way.
  [[nodiscard]] SourceLines some_lines(std::int64_t first, std::int64_t lines,
                                       std::int64_t step = 1) const {
    return {encoding, {{values.line(first)}, step * values.stride}, {}, lines, length};
  }
};

// Both kernels round to nearest even, copy the bits where the dtype stays the same, and return
// false if a finite value became infinite in a narrower dtype. `to` is a weight dtype.

// Value c of line r becomes value c of out.line(r).
[[nodiscard]] bool convert_lines(const SourceLines& in, DType to, const Lines<std::byte>& out);

// Value c of line r becomes value r of out.line(c). Each call visits every output line, so pass
// 256 lines or more at once: 32 run at half the speed.
[[nodiscard]] bool transpose_lines(const SourceLines& in, DType to, const Lines<std::byte>& out);

// The instruction set that the kernels run on, such as "AVX2".
std::string_view simd_target();

}  // namespace reloom
