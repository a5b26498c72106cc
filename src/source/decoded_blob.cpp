#include "source/decoded_blob.h"

#include <cstring>
#include <utility>

#include "base/buffer.h"

namespace reloom {
namespace {

constexpr int64_t kValueBytes = sizeof(float);
// Decoded at once, so that their codes stay in a core's own cache.
constexpr int64_t kStep = 256 * kKiB;

// No plane is itself decoded, so a thread uses these for one window at a time.
struct Scratch {
  std::array<Buffer, Window::kMostPlanes> planes;
  Buffer column;
  Buffer values;
};

Scratch& scratch() {
  thread_local Scratch own;
  return own;
}

Range cells_of(const Range& values, int64_t side) {
  return {values.begin / side, ceil_div(values.end(), side) - values.begin / side};
}

}  // namespace

DecodedBlob::DecodedBlob(CodecPtr codec, const Dims& shape, std::vector<StoredPlane> planes)
    : Blob(planes.front().blob->name(), checked_mul(volume(shape), kValueBytes)),
      codec_(std::move(codec)),
      matrix_(matrix_size(shape)),
      planes_(std::move(planes)) {}

void DecodedBlob::read_checked(int64_t offset, std::span<std::byte> out) const {
  if (offset % kValueBytes != 0 || out.size() % kValueBytes != 0) {
    fail("{} is read by whole values", name());
  }
  const int64_t start = offset / kValueBytes;
  const int64_t end = start + std::ssize(out) / kValueBytes;
  for (int64_t at = start; at < end;) {
    const int64_t line = at / matrix_.columns;
    const int64_t column = at % matrix_.columns;
    const int64_t most = std::min(end - at, kStep);
    const Range columns{column, std::min(matrix_.columns - column, most)};
    Range rows{line % matrix_.rows, 1};
    if (columns.size == matrix_.columns) {
      rows.size = std::min(most / columns.size, matrix_.rows - rows.begin);
    }
    decode(line / matrix_.rows, rows, columns, out.data() + (at - start) * kValueBytes);
    at += rows.size * columns.size;
  }
}

void DecodedBlob::decode(int64_t matrix, Range rows, Range columns, std::byte* out) const {
  const int64_t unit = codec_->column_unit();
  const Range units = cells_of(columns, unit);
  Window window{matrix_, rows,
                intersect({units.begin * unit, units.size * unit}, {0, matrix_.columns})};
  for (size_t plane = 0; plane < planes_.size(); ++plane) {
    window.planes[plane] = read_cells(plane, matrix, window);
  }
  if (window.columns == columns) return codec_->decode(window, {{out}, columns.size * kValueBytes});
  std::byte* wider = scratch().values.reserve(window.columns.size * kValueBytes);
  codec_->decode(window, {{wider}});
  std::memcpy(out, wider + (columns.begin - window.columns.begin) * kValueBytes,
              static_cast<size_t>(columns.size * kValueBytes));
}

Cells DecodedBlob::read_cells(size_t plane, int64_t matrix, const Window& window) const {
  const auto& [blob, offset, dtype, grid] = planes_[plane];
  const Range rows = cells_of(window.rows, grid.block.rows);
  const Range columns = cells_of(window.columns, grid.block.columns);
  const int64_t line_bytes = columns.size * grid.cell_bytes;
  std::byte* cells = scratch().planes[plane].reserve(rows.size * line_bytes);
  if (codec_->planes[plane].transposed) {
    const int64_t size = size_of(dtype);
    std::byte* column = scratch().column.reserve(rows.size * size);
    for (int64_t within = 0; within < line_bytes; within += size) {
      const int64_t before = matrix * grid.line_bytes() + columns.begin * grid.cell_bytes + within;
      blob->read(offset + before * grid.rows + rows.begin * size,
                 {column, static_cast<size_t>(rows.size * size)});
      for (int64_t row = 0; row < rows.size; ++row) {
        std::memcpy(cells + row * line_bytes + within, column + row * size,
                    static_cast<size_t>(size));
      }
    }
  } else {
    blob->read(offset + grid.offset(matrix, window.rows.begin, window.columns.begin),
               {cells, static_cast<size_t>(rows.size * line_bytes)});
  }
  return {cells, line_bytes, dtype, grid.block.rows, window.rows.begin % grid.block.rows};
}

}  // namespace reloom
