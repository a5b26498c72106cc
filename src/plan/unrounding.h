#pragma once

#include <span>

#include "containers/container.h"

namespace reloom {

// A release's tensor that is not quantized, and that training held in another dtype.
struct RoundedRelease {
  Chunk bytes;  // Row-major.
  DType dtype = DType::kF32;
  DType trained_in = DType::kBF16;

  // `values` are the trained ones from this byte on, cast to `dtype`. Those that only rounding has
  // changed become the release's again.
  void restore(int64_t offset, std::span<std::byte> values) const;
};

}  // namespace reloom
