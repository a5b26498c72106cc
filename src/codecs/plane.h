#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "tensor/dtype.h"
#include "tensor/piece.h"

namespace reloom {

// A quantized tensor is stored as several, its planes: codes, scales, zero points and so on. Its
// last two axes are the rows and columns of a matrix, and any others count matrices.

// So many rows and columns of a matrix. Those at its edges may be smaller.
struct Block {
  static constexpr int64_t kAll = int64_t{1} << 48;

  int64_t rows = 1;
  int64_t columns = 1;
  bool operator==(const Block&) const = default;
};

constexpr Block kWholeMatrix = {Block::kAll, Block::kAll};

// A plane has a cell for each block of values, row-major. A cell is one element, unless the
// plane's shape leaves it more.
struct Plane {
  std::vector<DType> dtypes;  // Those that are read. The first is written.
  Block block;
  bool transposed = false;  // Column-major, which is read and copied but not encoded.
  // Each row of the block has an equal share of a cell's bits to itself, the first the lowest.
  bool packs_rows = false;
  // Its blocks, of one row, run on through the whole tensor in row-major order. It is only read.
  bool flat = false;
};

// A plane as a container holds it.
struct HeldPlane {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  std::function<std::string()> bytes;  // Reads them, up to the first KiB.
};

// Where a plane's cells lie in its bytes.
struct Grid {
  Grid() = default;
  // For a plane of a tensor with the shape `values`.
  Grid(const Block& plane_block, const Dims& values, int64_t plane_bytes);

  // Of the cells of a box that starts on whole blocks.
  [[nodiscard]] int64_t bytes(const Dims& values) const;
  [[nodiscard]] int64_t line_bytes() const { return columns * cell_bytes; }
  // Of the cell that a value belongs to.
  [[nodiscard]] int64_t offset(int64_t matrix, int64_t row, int64_t column) const {
    return (matrix * rows + row / block.rows) * line_bytes() + column / block.columns * cell_bytes;
  }
  [[nodiscard]] int64_t offset(const Dims& values, const Dims& position) const;

  Block block;
  int64_t rows = 0;  // Cells of a matrix.
  int64_t columns = 0;
  int64_t cell_bytes = 0;
};

// One plane's cells for a window, in memory and row-major. They may have any alignment.
struct Cells {
  // The cells that this row of the window belongs to, from its first column on.
  [[nodiscard]] std::byte* row(int64_t index) const {
    return first + (skipped_rows + index) / block_rows * stride;
  }

  std::byte* first = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kU8;
  int64_t block_rows = 1;
  int64_t skipped_rows = 0;  // Of the first cells' rows, those above the window.
  // Of a flat plane: the matrix's first value, counted from the first value of the cell at `first`.
  int64_t flat_origin = 0;
};

// A rectangle of one matrix, with its cells in each plane.
struct Window {
  static constexpr size_t kMostPlanes = 8;

  // Every `step`th of its rows, from `first` on. Only blocks of one row allow a step.
  [[nodiscard]] Window some_rows(int64_t first, int64_t count, int64_t step = 1) const;

  Block matrix;  // The size of all of it.
  Range rows;
  Range columns;
  std::array<Cells, kMostPlanes> planes{};
};

// Which of its tensor's matrices a position lies in.
int64_t matrix_at(const Dims& values, const Dims& position);
inline Block matrix_size(const Dims& values) { return {values[values.size() - 2], values.back()}; }

}  // namespace reloom
