#include "source/cell_reader.h"

#include <algorithm>
#include <cstring>
#include <tuple>

namespace reloom {
namespace {

// Copying this much takes as long as a system call.
constexpr int64_t kGapWorthReading = 4 * kKiB;
constexpr int64_t kStagedBytes = 256 * kKiB;

Range cells_of(const Range& values, int64_t side) {
  return {values.begin / side, ceil_div(values.end(), side) - values.begin / side};
}

// A flat plane has one row of cells, from the window's first value to its last.
Range columns_of_cells(const Plane& plane, int64_t matrix, const Window& window) {
  if (!plane.flat) return cells_of(window.columns, plane.block.columns);
  const auto [rows, columns] = window.matrix;
  return cells_of({(matrix * rows + window.rows.begin) * columns + window.columns.begin,
                   (window.rows.size - 1) * columns + window.columns.size},
                  plane.block.columns);
}

}  // namespace

Range whole_columns(const Codec& codec, const Block& matrix, const Range& columns) {
  const int64_t unit = codec.column_unit();
  const Range units = cells_of(columns, unit);
  return intersect({units.begin * unit, units.size * unit}, {0, matrix.columns});
}

Window CellReader::read(const CodedTensor& coded, int64_t matrix, Range rows, Range columns) {
  const Block size = matrix_size(coded.stored->shape);
  Window window{size, rows, whole_columns(coded.codec(), size, columns)};
  for (size_t index = 0; index < coded.planes.size(); ++index) {
    const Plane& plane = coded.codec().planes[index];
    const auto& [chunk, grid] = coded.planes[index];
    const Range across = columns_of_cells(plane, matrix, window);
    const int64_t side = plane.flat ? Block::kAll : plane.block.rows;
    const int64_t stride = across.size * grid.cell_bytes;
    std::byte* cells = planes_[index].reserve(cells_of(rows, side).size * stride);
    read_plane(coded, matrix, index, window, {{cells}, stride});
    const int64_t origin =
        plane.flat ? matrix * size.rows * size.columns - across.begin * plane.block.columns : 0;
    window.planes[index] = {cells, stride, chunk->dtype(), side, rows.begin % side, origin};
  }
  return window;
}

void CellReader::read_plane(const CodedTensor& coded, int64_t matrix, size_t plane,
                            const Window& window, const Lines<std::byte>& out) {
  const Plane& form = coded.codec().planes[plane];
  const auto& [chunk, grid] = coded.planes[plane];
  const Range columns = columns_of_cells(form, matrix, window);
  const int64_t skipped = columns.begin * grid.cell_bytes;
  const int64_t size = columns.size * grid.cell_bytes;
  if (form.flat) return read_runs(*chunk, {skipped, 1, size, size}, out);
  const Range rows = cells_of(window.rows, grid.block.rows);
  const int64_t before = grid.offset(matrix, 0, 0);
  if (!form.transposed) {
    const int64_t line = grid.line_bytes();
    return read_runs(*chunk, {before + rows.begin * line + skipped, rows.size, size, line}, out);
  }
  // A cell that takes all columns may span several elements of a stored line. It is then those
  // lines of the turned plane, one after another.
  const int64_t each = size_of(chunk->dtype());
  const int64_t line = chunk->box().shape.back() * each;
  const int64_t depth = line / each / grid.rows;
  read_turned(*chunk,
              {before + skipped / each * line + rows.begin * depth * each, size / each / depth,
               rows.size * depth * each, line},
              {out.base, out.stride / depth});
}

void CellReader::read_runs(const SourceChunk& chunk, const Runs& runs,
                           const Lines<std::byte>& out) {
  const int64_t start = chunk.payload().offset + runs.offset;
  if (runs.size == runs.stride && (runs.count == 1 || out.stride == runs.size)) {
    return read_chunk(reader_, chunk, start,
                      {out.line(0), static_cast<size_t>(runs.count * runs.size)});
  }
  const bool through_gaps = runs.stride - runs.size <= kGapWorthReading;
  const int64_t most = through_gaps ? std::max<int64_t>(kStagedBytes / runs.stride, 1) : 1;
  for (int64_t first = 0; first < runs.count; first += most) {
    const int64_t count = std::min(most, runs.count - first);
    std::byte* read = count == 1 ? out.line(first) : with_gaps_.reserve(kStagedBytes);
    read_chunk(reader_, chunk, start + first * runs.stride,
               {read, static_cast<size_t>((count - 1) * runs.stride + runs.size)});
    for (int64_t line = 0; count > 1 && line < count; ++line) {
      std::memcpy(out.line(first + line), read + line * runs.stride,
                  static_cast<size_t>(runs.size));
    }
  }
}

void CellReader::read_turned(const SourceChunk& chunk, const Runs& runs,
                             const Lines<std::byte>& out) {
  constexpr int64_t kLeastLines = 32;
  const int64_t each = size_of(chunk.dtype());
  const int64_t piece = std::min(runs.size, kStagedBytes / kLeastLines);
  const int64_t most = kStagedBytes / piece;
  std::byte* staged = unturned_.reserve(kStagedBytes);
  for (int64_t first = 0; first < runs.count; first += most) {
    for (int64_t done = 0; done < runs.size; done += piece) {
      const Runs part{runs.offset + first * runs.stride + done, std::min(most, runs.count - first),
                      std::min(piece, runs.size - done), runs.stride};
      read_runs(chunk, part, {{staged}, part.size});
      const Lines<std::byte> to{{out.line(done / each) + first * each}, out.stride};
      if (each == 2 || each == 4) {
        // The kernel keeps the bits of anything that has a float's size.
        const DType like = each == 2 ? DType::kBF16 : DType::kF32;
        std::ignore = transpose_lines(
            {plain_encoding(like), {{staged}, part.size}, {}, part.count, part.size / each}, like,
            to);
        continue;
      }
      for (int64_t line = 0; line < part.count; ++line) {
        for (int64_t at = 0; at < part.size; at += each) {
          std::memcpy(to.line(at / each) + line * each, staged + line * part.size + at,
                      static_cast<size_t>(each));
        }
      }
    }
  }
}

}  // namespace reloom
