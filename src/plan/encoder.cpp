#include "plan/encoder.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace reloom {
namespace {

constexpr int64_t kTileValues = kMiB;
// Source lines in a tile. A transposition needs this many at once.
constexpr int64_t kTileLines = 128;

const std::byte* gather_box(const StoredTensor& stored, const Box& box, DType dtype,
                            Worker& worker) {
  std::byte* values =
      worker.buffer.reserve(std::max(kTileValues, volume(box.shape)) * size_of(dtype));
  worker.requests.clear();
  OutputTensor{&stored, dtype}.request(box, values, worker.requests);
  worker.gatherer.gather(worker.requests);
  return values;
}

// A tile is a few whole lines of the source, so that this is read once and in order.
Block tile_size(Block block, const Block& band, bool transposes) {
  block = {std::min(block.rows, band.rows), std::min(block.columns, band.columns)};
  const auto within = [](int64_t most, int64_t unit) { return std::max(most / unit * unit, unit); };
  if (transposes) {
    const int64_t width = within(std::min(kTileLines, kTileValues / block.rows), block.columns);
    return {within(kTileValues / width, block.rows), width};
  }
  const int64_t height = within(std::min(kTileLines, kTileValues / block.columns), block.rows);
  return {height, within(kTileValues / height, block.columns)};
}

// Where a piece lies along the rows or the columns of its tile.
struct Span {
  int64_t first;
  int64_t count;
  int64_t step;
};

Span span_of(const Piece& piece, size_t stored_axis) {
  for (const Axis axis : kAxes) {
    if (piece.along[axis].axis != static_cast<int>(stored_axis)) continue;
    return {piece.origin[stored_axis], piece.region[axis].size, piece.along[axis].step};
  }
  return {piece.origin[stored_axis], 1, 1};
}

// Whether the piece is whole rows of a tile, and shares no block with another.
bool encodes_alone(const Piece& piece, const Dims& tile, int64_t block_rows) {
  const auto [first, count, step] = span_of(piece, tile.size() - 2);
  const bool ends_well = count % block_rows == 0 || first + count == matrix_size(tile).rows;
  return span_of(piece, tile.size() - 1).count == tile.back() &&
         (block_rows == 1 || (step == 1 && first % block_rows == 0 && ends_well));
}

void add_loss(std::span<const float> exact, const float* rounded, Loss& loss) {
  for (const double value : exact) {
    const double error = *rounded++ - value;
    loss.values += value * value;
    loss.errors += error * error;
  }
}

std::byte* bytes_of(std::vector<float>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

}  // namespace

// Whole blocks of one matrix, and where their cells go.
struct Encoder::Tile {
  const StoredTensor& stored;
  Box box;
  Window window;
  float peak;
};

Encoder::Encoder(CheckedReader& reader, CheckedReader* base, const Peaks& peaks)
    : source_(reader.source()),
      peaks_(peaks),
      has_base_(base != nullptr),
      worker_{Gatherer(reader)},
      base_{has_base_ ? Gatherer(*base) : Gatherer()} {}

void Encoder::encode(const OutputTensor& tensor, const Box& band,
                     std::span<std::byte* const> planes, Losses* losses) {
  const StoredTensor& stored = *tensor.stored;
  std::vector<std::pair<OutputTensor, std::byte*>> outputs;
  for (size_t plane = 0; plane < planes.size(); ++plane) {
    const OutputTensor output = OutputTensor::plane_of(stored, plane);
    outputs.emplace_back(output, output.starts_cells(band)
                                     ? planes[plane]
                                     : unwanted_[plane].reserve(output.bytes(band.shape)));
  }
  const size_t row_axis = band.shape.size() - 2;
  const Block size = matrix_size(band.shape);
  const Block step = tile_size(stored.codec->block(), size, tensor.transposes);
  const Dims strides = row_major_strides(band.shape);
  for (int64_t matrix = 0; matrix * size.rows * size.columns < volume(band.shape); ++matrix) {
    Tile tile{stored, Box::whole(stored.shape), {matrix_size(stored.shape), {}, {}}, 0};
    for (size_t axis = 0; axis < row_axis; ++axis) {
      const int64_t before = matrix * size.rows * size.columns / strides[axis];
      tile.box.origin[axis] = band.origin[axis] + before % band.shape[axis];
      tile.box.shape[axis] = 1;
    }
    tile.peak = peaks_.of(source_.model(), stored, tile.box);
    auto& [whole, rows, columns, cells] = tile.window;
    for (int64_t row = 0; row < size.rows; row += step.rows) {
      rows = {band.origin[row_axis] + row, std::min(step.rows, size.rows - row)};
      tile.box.origin[row_axis] = rows.begin;
      tile.box.shape[row_axis] = rows.size;
      for (int64_t column = 0; column < size.columns; column += step.columns) {
        columns = {column, std::min(step.columns, size.columns - column)};
        tile.box.origin.back() = columns.begin;
        tile.box.shape.back() = columns.size;
        for (const auto& [output, start] : outputs) {
          cells[output.plane] = {start + (output.offset_of(tile.box) - output.offset_of(band)),
                                 output.grid.line_bytes(), output.dtype, output.grid.block.rows};
        }
        encode_tile(tile, losses);
      }
    }
  }
}

SourceLines Encoder::load(const Tile& tile, std::span<const Piece> pieces) {
  const bool narrow = !has_base_ && std::ranges::all_of(pieces, [&](const Piece& piece) {
    return piece.parameter == Piece::kPadding ||
           exact_dtype(source_.storage(piece.parameter).encoding) == DType::kBF16;
  });
  const DType dtype = narrow ? DType::kBF16 : DType::kF32;
  const Piece& first = pieces.front();
  if (!has_base_ && pieces.size() == 1 && first.parameter != Piece::kPadding &&
      !first.transposed()) {
    const auto lines = worker_.gatherer.view(first.parameter, first.region);
    if (lines && lines->encoding == plain_encoding(dtype)) return *lines;
  }
  const int64_t columns = tile.window.columns.size;
  return {plain_encoding(dtype),
          {{gather_box(tile.stored, tile.box, dtype, worker_)}, columns * size_of(dtype)},
          {},
          tile.window.rows.size,
          columns};
}

void Encoder::encode_tile(const Tile& tile, Losses* losses) {
  const Codec& codec = *tile.stored.codec;
  const std::vector<Piece> pieces = tile.stored.pieces_in(tile.box);
  const SourceLines values = load(tile, pieces);
  const std::byte* base =
      has_base_ ? gather_box(tile.stored, tile.box, DType::kF32, base_) : nullptr;
  // Each piece by itself, if they can be, so that the codec sums each one's loss in passing.
  const bool apart = std::ranges::all_of(pieces, [&](const Piece& piece) {
    return piece.parameter != Piece::kPadding &&
           encodes_alone(piece, tile.box.shape, codec.block().rows);
  });
  if (!apart && !codec.encode(values, {tile.peak}, tile.window, nullptr)) {
    fail_unencodable("tensor " + tile.stored.name);
  }
  const bool summed = apart && codec.sums_loss && losses != nullptr;
  for (const Piece& piece : pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    const auto [first, count, step] = span_of(piece, tile.box.shape.size() - 2);
    Losses::Sums sums;
    if (apart &&
        !codec.encode(values.some_lines(first, count, step), {tile.peak},
                      tile.window.some_rows(first, count, step), summed ? &sums.loss : nullptr)) {
      fail_unencodable(
          describe_matrix(source_.model(), piece.parameter, piece.region[kExpert].begin));
    }
    if (losses == nullptr) continue;
    // The kernels sum squares in f32, which overflows from 2e19 on.
    const bool lacks_loss = !summed || !std::isfinite(sums.loss.values + sums.loss.errors);
    if (lacks_loss) sums.loss = {};
    if (lacks_loss || base != nullptr) measure(tile, piece, values, base, sums, lacks_loss);
    losses->add(std::string(source_.model()[piece.parameter].local_name()), sums);
  }
}

void Encoder::measure(const Tile& tile, const Piece& piece, const SourceLines& values,
                      const std::byte* base, Losses::Sums& sums, bool loss) {
  const Span rows = span_of(piece, tile.box.shape.size() - 2);
  const Span columns = span_of(piece, tile.box.shape.size() - 1);
  // Neighbouring values at once, and others one by one.
  const int64_t run = columns.step == 1 ? columns.count : 1;
  decoded_.resize(static_cast<size_t>(values.length));
  exact_.resize(decoded_.size());
  for (int64_t index = 0; index < rows.count; ++index) {
    const int64_t row = rows.first + index * rows.step;
    tile.stored.codec->decode(tile.window.some_rows(row, 1), {{bytes_of(decoded_)}});
    std::ignore = convert_lines(values.some_lines(row, 1), DType::kF32, {{bytes_of(exact_)}});
    for (int64_t done = 0; done < columns.count; done += run) {
      const int64_t at = columns.first + done * columns.step;
      const auto size = static_cast<size_t>(run);
      if (loss) add_loss({&exact_[at], size}, &decoded_[at], sums.loss);
      if (base == nullptr) continue;
      const std::span start(reinterpret_cast<const float*>(base) + row * values.length + at, size);
      const Survival before = sums.survival;
      add_survival(start, &exact_[at], &decoded_[at], sums.survival);
      if (!std::isfinite(sums.survival.update + sums.survival.left)) {
        sums.survival = before;
        scalar::add_survival(start, &exact_[at], &decoded_[at], sums.survival);
      }
    }
  }
}

}  // namespace reloom
