#include "source/decoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "base/text.h"
#include "kernels/magnitude.h"

namespace reloom {
namespace {

constexpr int64_t kDecodedBytes = sizeof(float);
// Of codes in a window. They stay in a core's own cache between the read and the kernel.
constexpr int64_t kCodeBytes = 256 * kKiB;
// Transposed codes are read in a run for each column of cells, and need more to keep those long.
constexpr int64_t kTurnedCodeBytes = kMiB;
constexpr int64_t kTurnedRunBytes = 4 * kKiB;

// At most so many values have this many bytes of codes.
int64_t values_in(const CodedTensor& coded, int64_t bytes) {
  const Grid& grid = coded.planes.front().grid;
  const Block size = matrix_size(coded.stored->shape);
  return std::max<int64_t>(bytes / grid.cell_bytes, 1) * std::min(grid.block.rows, size.rows) *
         std::min(grid.block.columns, size.columns);
}

bool is_finite(const std::byte* values, int64_t count) {
  return std::isfinite(
      largest_magnitude({values, static_cast<size_t>(count * kDecodedBytes)}, DType::kF32));
}

// Such a weight is NaN as one in bf16 may be, and passes as that does.
bool is_nan_code(const Cells& codes, int64_t row, int64_t column) {
  return codes.dtype == DType::kF8E4M3 &&
         (std::to_integer<int>(codes.row(row)[column]) & 0x7F) == 0x7F;
}

}  // namespace

Block Decoder::window_size(const CodedTensor& coded, const Block& wanted, bool transposes) {
  constexpr int64_t kWidest = 32 * kKiB;
  constexpr int64_t kWidestToTranspose = kKiB;
  const Codec& codec = coded.codec();
  const Plane& codes = codec.planes.front();
  int64_t columns = transposes ? kWidestToTranspose : kWidest;
  const int64_t values = values_in(coded, codes.transposed ? kTurnedCodeBytes : kCodeBytes);
  if (codes.transposed) {
    const int64_t elements = kTurnedRunBytes / size_of(coded.planes.front().chunk->dtype());
    columns = std::min(columns, values / std::min(wanted.rows, elements * codes.block.rows));
  }
  const int64_t unit = codec.column_unit();
  columns = wanted.columns <= columns ? wanted.columns : std::max(columns - columns % unit, unit);
  // A flat plane is read from a window's first value to its last.
  const int64_t read = codes.flat ? coded.stored->shape.back() : round_up(columns, unit);
  return {std::max<int64_t>(values / read, 1), columns};
}

void Decoder::hold(const CodedTensor& coded, int64_t matrix, Range rows, Range columns) {
  const Block size = matrix_size(coded.stored->shape);
  const bool reads_ahead = coded.codec().planes.front().transposed;
  if (reads_ahead && coded_ == &coded && matrix_ == matrix &&
      intersect(window_.rows, rows) == rows &&
      window_.columns == whole_columns(coded.codec(), size, columns)) {
    return;
  }
  // More rows of transposed codes take no more reads, and are likely to be wanted next.
  if (reads_ahead && columns.size == size.columns) {
    const int64_t ahead = values_in(coded, kTurnedCodeBytes) / size.columns;
    rows.size = std::max(rows.size, std::min(ahead, size.rows - rows.begin));
  }
  coded_ = nullptr;  // A read may fail.
  window_ = cells_.read(coded, matrix, rows, columns);
  coded_ = &coded;
  matrix_ = matrix;
}

void Decoder::decode(Range rows, int64_t step, const Lines<std::byte>& out) const {
  const int64_t count = step == 1 ? rows.size : 1;
  for (int64_t line = 0; line * step < rows.size; line += count) {
    const Window part = window_.some_rows(rows.begin + line * step - window_.rows.begin, count);
    const Lines<std::byte> to{{out.line(line)}, out.stride};
    in_context(coded_->stored->name, [&] { coded_->codec().decode(part, to); });
    if (!coded_->tolerant) check_finite(part, to);
  }
}

SourceLines Decoder::decode(Range rows, int64_t step, Range columns, Buffer& buffer) const {
  const int64_t count = ceil_div(rows.size, step);
  const int64_t stride = window_.columns.size * kDecodedBytes;
  std::byte* values = buffer.reserve(count * stride);
  decode(rows, step, {{values}, stride});
  const std::byte* first = values + (columns.begin - window_.columns.begin) * kDecodedBytes;
  return {Encoding::kF32, {{first}, stride}, {}, count, columns.size};
}

void Decoder::check_finite(const Window& part, const Lines<std::byte>& out) const {
  const int64_t columns = part.columns.size;
  const bool one_run = out.stride == columns * kDecodedBytes;
  if (one_run && is_finite(out.line(0), part.rows.size * columns)) return;
  for (int64_t row = 0; row < part.rows.size; ++row) {
    if (is_finite(out.line(row), columns)) continue;
    for (int64_t column = 0; column < columns; ++column) {
      float value = 0;
      std::memcpy(&value, out.line(row) + column * kDecodedBytes, sizeof value);
      if (std::isfinite(value) || is_nan_code(part.planes.front(), row, column)) continue;
      std::vector<std::string> others = coded_->stored->keys();
      others.erase(others.begin());
      fail(
          "tensor {} decodes to NaN or infinity in row {}, column {}, under a scale that is not "
          "finite or is out of range. Check {}",
          coded_->stored->name, part.rows.begin + row, part.columns.begin + column,
          join(others, ", "));
    }
  }
}

}  // namespace reloom
