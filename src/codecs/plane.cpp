#include "codecs/plane.h"

namespace reloom {
namespace {

int64_t count_cells(const Block& block, Dims values) {
  values[values.size() - 2] = ceil_div(values[values.size() - 2], block.rows);
  values.back() = ceil_div(values.back(), block.columns);
  return volume(values);
}

}  // namespace

Grid::Grid(const Block& plane_block, const Dims& values, int64_t plane_bytes)
    : block(plane_block),
      rows(ceil_div(matrix_size(values).rows, block.rows)),
      columns(ceil_div(values.back(), block.columns)) {
  const int64_t cells = count_cells(block, values);
  if (cells == 0 || plane_bytes % cells != 0) {
    fail("{} bytes are no whole cells for a tensor of shape {}", plane_bytes, to_string(values));
  }
  cell_bytes = plane_bytes / cells;
}

int64_t Grid::bytes(const Dims& values) const { return count_cells(block, values) * cell_bytes; }

int64_t Grid::offset(const Dims& values, const Dims& position) const {
  return offset(matrix_at(values, position), position[position.size() - 2], position.back());
}

Window Window::some_rows(int64_t first, int64_t count, int64_t step) const {
  Window part = *this;
  part.rows = {rows.begin + first, count};
  for (Cells& cells : part.planes) {
    cells.first = cells.row(first);
    cells.skipped_rows = (cells.skipped_rows + first) % cells.block_rows;
    cells.stride *= step;
  }
  return part;
}

int64_t matrix_at(const Dims& values, const Dims& position) {
  int64_t matrix = 0;
  for (size_t axis = 0; axis + 2 < values.size(); ++axis) {
    matrix = matrix * values[axis] + position[axis];
  }
  return matrix;
}

}  // namespace reloom
