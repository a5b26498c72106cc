#pragma once

#include <cstddef>
#include <span>

#include "tensor/dtype.h"

namespace reloom {

// Of values in bf16, f16 or f32, at any alignment. NaN if any is NaN, and 0 if there are none. It
// runs at the speed of memory.
float largest_magnitude(std::span<const std::byte> values, DType dtype);

}  // namespace reloom
