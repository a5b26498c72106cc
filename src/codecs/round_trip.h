#pragma once

#include <span>

#include "codecs/format.h"
#include "codecs/plane.h"

namespace reloom {

// The values that are rounded together.
Block block_of(const Format& format);

// Makes rows of `columns` values, which start on whole blocks, what a reader of that format would
// find. Their own largest magnitude stands in for a matrix's. False if it cannot hold them.
[[nodiscard]] bool round_rows(const Format& format, std::span<float> values, int64_t columns);

}  // namespace reloom
