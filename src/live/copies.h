#pragma once

#include <span>
#include <vector>

#include "source/move.h"

namespace reloom {

// A strided copy out of one of several flat buffers. It is all numbers, so that torch can run the
// same plan on a GPU.
struct Copy {
  size_t tensor = 0;
  Stride stride;
  float shift = 0;  // Added to each value, in f32.
};

struct FlatBuffer {
  std::span<std::byte> bytes;
  DType dtype = DType::kBF16;
};

// Runs copies through the kernels, on the calling thread. One that reaches outside a buffer is an
// error, and then none has run.
void run_copies(std::span<const Copy> copies, std::span<const FlatBuffer> sources,
                const FlatBuffer& target);

}  // namespace reloom
