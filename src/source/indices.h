#pragma once

#include <cstddef>
#include <cstdint>

#include "layouts/indices.h"

// A family's indices, such as a table of experts. Stacks hold them as integers of either width.
// They are read as f32, so that comparing and fingerprints take them as any other values.
namespace reloom {

constexpr DType kSavedIndices = DType::kI64;

// Whether a value goes from one to the other by recode_index.
constexpr bool recodes_indices(DType from, DType to) {
  const auto holds = [](DType dtype) { return is_index_dtype(dtype) || dtype == DType::kF32; };
  return from != to && holds(from) && holds(to);
}

// False, with nothing written, unless the value is a whole number that f32 holds exactly.
[[nodiscard]] bool recode_index(const std::byte* from, DType from_dtype, std::byte* to,
                                DType to_dtype);

}  // namespace reloom
