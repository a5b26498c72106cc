#pragma once

#include <algorithm>
#include <vector>

#include "codecs/plane.h"

namespace reloom {

// Of one of a tensor's matrices.
struct Rectangle {
  int64_t matrix = 0;
  Range rows;
  Range columns;
};

// Those that a run of a row-major tensor's elements falls into, in order.
inline std::vector<Rectangle> rectangles_of(const Block& size, const Range& elements) {
  std::vector<Rectangle> all;
  for (int64_t at = elements.begin; at < elements.end();) {
    const int64_t line = at / size.columns;
    const int64_t left = elements.end() - at;
    const Range columns{at % size.columns, std::min(size.columns - at % size.columns, left)};
    Range rows{line % size.rows, 1};
    if (columns.size == size.columns) {
      rows.size = std::min(left / size.columns, size.rows - rows.begin);
    }
    all.push_back({line / size.rows, rows, columns});
    at += rows.size * columns.size;
  }
  return all;
}

}  // namespace reloom
