#include "plan/encoder.h"

#include <algorithm>
#include <cmath>
#include <optional>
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
Progression lines_of(const Piece& piece, size_t stored_axis) {
  for (const Axis axis : kAxes) {
    if (piece.along[axis].axis != static_cast<int>(stored_axis)) continue;
    return {piece.origin[stored_axis], piece.region[axis].size, piece.along[axis].step};
  }
  return {piece.origin[stored_axis], 1, 1};
}

// Whether the piece is whole rows of a tile, and shares no block with another.
bool encodes_alone(const Piece& piece, const Dims& tile, int64_t block_rows) {
  const auto [first, count, step] = lines_of(piece, tile.size() - 2);
  const bool ends_well = count % block_rows == 0 || first + count == matrix_size(tile).rows;
  return lines_of(piece, tile.size() - 1).count == tile.back() &&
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

DType narrowest_dtype(const Source& source, std::span<const Piece> pieces) {
  std::optional<Encoding> common;
  for (const Piece& piece : pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    const Encoding own = source.storage(piece.parameter).encoding;
    common = common_encoding(common.value_or(own), own);
  }
  return exact_dtype(common.value_or(Encoding::kBF16));
}

const SourceChunk& released_plane(const OutputTensor& first, const OutputTensor& plane) {
  const auto& [chunk, grid] = first.released->planes.at(plane.plane);
  if (chunk->dtype() != plane.dtype || grid.cell_bytes != plane.grid.cell_bytes ||
      grid.block != plane.grid.block || first.released->stored->shape != first.stored->shape) {
    fail("tensor {} cannot be written in the form of the release's {}", plane.name(),
         chunk->tensor_name());
  }
  return *chunk;
}

// Whole blocks of one matrix, and where their cells go.
struct Encoder::Tile {
  const StoredTensor& stored;
  Box box;
  std::optional<float> peak;
  Window window{};
  std::optional<Window> released{};
};

int64_t Encoder::memory_for(const OutputTensor& tensor) {
  const Codec& codec = *tensor.stored->codec;
  const Block matrix = matrix_size(tensor.stored->shape);
  const int64_t block =
      std::min(codec.block().rows, matrix.rows) * std::min(codec.block().columns, matrix.columns);
  // A tile of the model and one of the base.
  return 2 * (std::max(kTileValues, block) * size_of(DType::kF32) + Gatherer::kScratch) +
         (tensor.released != nullptr ? Keeper::memory_for(codec, matrix) : 0);
}

Encoder::Encoder(CheckedReader& reader, CheckedReader* base, Peaks& peaks)
    : source_(reader.source()),
      peaks_(peaks),
      has_base_(base != nullptr),
      worker_{Gatherer(reader)},
      base_{has_base_ ? Gatherer(*base) : Gatherer()} {}

void Encoder::encode(const OutputTensor& tensor, const Box& band,
                     std::span<std::byte* const> planes, Losses* losses) {
  struct Output {
    OutputTensor plane;
    std::byte* start;
    std::byte* released;
  };
  const StoredTensor& stored = *tensor.stored;
  std::vector<Output> outputs;
  for (size_t index = 0; index < planes.size(); ++index) {
    const OutputTensor plane = OutputTensor::plane_of(stored, index);
    std::byte* start = plane.starts_cells(band) ? planes[index]
                                                : unwanted_[index].reserve(plane.bytes(band.shape));
    outputs.push_back({plane, start, read_released(tensor, plane, band, start)});
  }
  const size_t row_axis = band.shape.size() - 2;
  const Block size = matrix_size(band.shape);
  const Block step = tile_size(stored.codec->block(), size, tensor.transposes);
  const int64_t first = matrix_at(stored.shape, band.origin);
  const int64_t end = first + volume(band.shape) / (size.rows * size.columns);
  for (int64_t matrix = first; matrix < end; ++matrix) {
    Tile tile{stored, matrix_box(stored.shape, matrix), peaks_.of(tensor, matrix, worker_)};
    auto& [whole, rows, columns, cells] = tile.window;
    whole = matrix_size(stored.shape);
    for (int64_t row = 0; row < size.rows; row += step.rows) {
      rows = {band.origin[row_axis] + row, std::min(step.rows, size.rows - row)};
      tile.box.origin[row_axis] = rows.begin;
      tile.box.shape[row_axis] = rows.size;
      for (int64_t column = 0; column < size.columns; column += step.columns) {
        columns = {column, std::min(step.columns, size.columns - column)};
        tile.box.origin.back() = columns.begin;
        tile.box.shape.back() = columns.size;
        if (tensor.released != nullptr) tile.released = tile.window;
        for (const auto& [plane, start, released] : outputs) {
          const int64_t offset = plane.offset_of(tile.box) - plane.offset_of(band);
          Cells& own = cells[plane.plane];
          own = {start + offset, plane.grid.line_bytes(), plane.dtype, plane.grid.block.rows};
          if (tile.released) (tile.released->planes[plane.plane] = own).first = released + offset;
        }
        encode_tile(tile, losses);
      }
    }
  }
}

std::byte* Encoder::read_released(const OutputTensor& first, const OutputTensor& plane,
                                  const Box& band, std::byte* own) {
  if (first.released == nullptr) return nullptr;
  const SourceChunk& chunk = released_plane(first, plane);
  const int64_t size = plane.bytes(band.shape);
  // Every tile needs a matrix's own cells again, after the first may have changed them.
  std::byte* cells = plane.grid.block == kWholeMatrix ? released_[plane.plane].reserve(size) : own;
  chunk.blob().read(chunk.payload().offset + plane.offset_of(band),
                    {cells, static_cast<size_t>(size)});
  return cells;
}

SourceLines Encoder::load(const Tile& tile, std::span<const Piece> pieces) {
  const bool narrow = !has_base_ && narrowest_dtype(source_, pieces) == DType::kBF16;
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
  const std::vector<Piece> pieces = tile.stored.pieces_in(tile.box);
  const size_t rank = tile.box.shape.size();
  portions_.clear();
  for (const Piece& piece : pieces) {
    portions_.push_back({lines_of(piece, rank - 2), lines_of(piece, rank - 1)});
  }
  const SourceLines values = load(tile, pieces);
  const bool summed = tile.released ? encode_like_release(tile, pieces, values)
                                    : encode_afresh(tile, pieces, values, losses != nullptr);
  if (losses == nullptr) return;
  const std::byte* base =
      has_base_ ? gather_box(tile.stored, tile.box, DType::kF32, base_) : nullptr;
  for (size_t index = 0; index < pieces.size(); ++index) {
    if (pieces[index].parameter == Piece::kPadding) continue;
    Outcome& outcome = portions_[index].outcome;
    // The kernels sum squares in f32, which overflows from 2e19 on.
    const bool lacks_loss = !summed || !std::isfinite(outcome.loss.values + outcome.loss.errors);
    if (lacks_loss) outcome.loss = {};
    if (base != nullptr) outcome.survival = {};
    if (lacks_loss || base != nullptr) measure(tile, values, base, portions_[index], lacks_loss);
    losses->by_kind[reported_as(source_.model(), pieces[index].parameter)].add(outcome);
  }
}

bool Encoder::encode_afresh(const Tile& tile, std::span<const Piece> pieces,
                            const SourceLines& values, bool with_loss) {
  const Codec& codec = *tile.stored.codec;
  const Scaling scaling{tile.peak.value_or(0)};
  // Each piece by itself, if they can be, so that the codec sums each one's loss in passing.
  const bool apart = std::ranges::all_of(pieces, [&](const Piece& piece) {
    return piece.parameter != Piece::kPadding &&
           encodes_alone(piece, tile.box.shape, codec.block().rows);
  });
  if (!apart) {
    if (!codec.encode(values, scaling, tile.window, nullptr)) fail_in(tile, pieces);
    return false;
  }
  const bool summed = codec.sums_loss && with_loss;
  for (size_t index = 0; index < pieces.size(); ++index) {
    const auto [first, count, step] = portions_[index].rows;
    if (!codec.encode(values.some_lines(first, count, step), scaling,
                      tile.window.some_rows(first, count, step),
                      summed ? &portions_[index].outcome.loss : nullptr)) {
      fail_in(tile, pieces.subspan(index, 1));
    }
  }
  return summed;
}

bool Encoder::encode_like_release(const Tile& tile, std::span<const Piece> pieces,
                                  const SourceLines& values) {
  const Keeper::Job job{*tile.stored.codec, values,      narrowest_dtype(source_, pieces),
                        *tile.released,     tile.window, tile.peak};
  if (!keeper_.encode(job, portions_)) fail_in(tile, pieces);
  if (tile.peak && tile.window.rows.begin == 0 && tile.window.columns.begin == 0) {
    portions_.front().outcome.rescaled = 1;
  }
  return true;
}

void Encoder::fail_in(const Tile& tile, std::span<const Piece> pieces) const {
  const Piece& first = pieces.front();
  fail_unencodable(
      pieces.size() > 1 || first.parameter == Piece::kPadding
          ? "tensor " + tile.stored.name
          : describe_matrix(source_.model(), first.parameter, first.region[kExpert].begin));
}

void Encoder::measure(const Tile& tile, const SourceLines& values, const std::byte* base,
                      Portion& portion, bool loss) {
  auto& [rows, columns, sums] = portion;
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
