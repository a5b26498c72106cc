#include "plan/encoder.h"

#include <cmath>
#include <cstring>
#include <tuple>

namespace reloom {
namespace {

constexpr int64_t kTileValues = kMiB;
// Source lines in a tile. A transposition needs this many at once.
constexpr int64_t kTileLines = 128;

[[noreturn]] void fail_unencodable(std::string_view what) {
  fail("{} holds NaN, infinity or a value near the largest float, and cannot be quantized", what);
}

const std::byte* gather_box(const StoredTensor& stored, const Box& box, DType dtype,
                            Worker& worker) {
  std::byte* values = worker.buffer.reserve(kTileValues * size_of(dtype));
  worker.requests.clear();
  OutputTensor{&stored, Plane::kValues, dtype}.request(box, values, worker.requests);
  worker.gatherer.gather(worker.requests);
  return values;
}

}  // namespace

// Whole blocks of one matrix, and where their codes and scales go.
struct Encoder::Tile {
  const OutputTensor& tensor;
  Box box;
  Lines<std::byte> codes;
  Lines<std::byte> scales;

  [[nodiscard]] int64_t rows() const { return box.shape[box.shape.size() - 2]; }
  [[nodiscard]] int64_t columns() const { return box.shape.back(); }
};

Encoder::Encoder(CheckedReader& reader, CheckedReader* base)
    : source_(reader.source()),
      has_base_(base != nullptr),
      worker_{Gatherer(reader)},
      base_{has_base_ ? Gatherer(*base) : Gatherer()} {}

void Encoder::encode(const OutputTensor& tensor, const Box& band, std::byte* codes,
                     std::byte* scales, Losses* losses) {
  const size_t row_axis = band.shape.size() - 2;
  const int64_t rows = band.shape[row_axis];
  const int64_t columns = band.shape.back();
  const Fp8Block block = tensor.block.value_or(Fp8Block{1, kMxfp4Block});
  const int64_t share = tensor.block ? 1 : values_per_element(Plane::kCodes);
  const int64_t scale_bytes = tensor.block ? size_of(DType::kF32) : 1;
  const int64_t scale_stride = ceil_div(columns, block.columns) * scale_bytes;

  // A tile is a few whole lines of the source, so that this is read once and in order.
  const auto within = [](int64_t most, int64_t unit) { return std::max(most / unit * unit, unit); };
  int64_t height = within(kTileLines, block.rows);
  int64_t width = within(kTileValues / height, block.columns);
  if (tensor.transposes) {
    width = within(kTileLines, block.columns);
    height = within(kTileValues / width, block.rows);
  }
  Box box = band;
  for (int64_t matrix = 0; matrix < volume(band.shape) / rows / columns; ++matrix) {
    if (row_axis > 0) std::tie(box.origin[0], box.shape[0]) = std::pair(band.origin[0] + matrix, 1);
    for (int64_t row = 0; row < rows; row += height) {
      for (int64_t column = 0; column < columns; column += width) {
        box.origin[row_axis] = band.origin[row_axis] + row;
        box.shape[row_axis] = std::min(height, rows - row);
        box.origin.back() = band.origin.back() + column;
        box.shape.back() = std::min(width, columns - column);
        const int64_t line = matrix * rows + row;
        encode_tile(
            {tensor,
             box,
             {{codes + (line * columns + column) / share}, columns / share},
             {{scales + line / block.rows * scale_stride + column / block.columns * scale_bytes},
              scale_stride}},
            losses);
      }
    }
  }
}

SourceLines Encoder::load(const Tile& tile, std::span<const Piece> pieces) {
  const bool narrow = !has_base_ && std::ranges::all_of(pieces, [&](const Piece& piece) {
    return exact_dtype(source_.storage(piece.parameter).encoding) == DType::kBF16;
  });
  const DType dtype = narrow ? DType::kBF16 : DType::kF32;
  if (!has_base_ && pieces.size() == 1 && !pieces[0].transposed()) {
    const auto lines = worker_.gatherer.view(pieces[0].parameter, pieces[0].region);
    if (lines && lines->encoding == plain_encoding(dtype)) return *lines;
  }
  const std::byte* values = gather_box(*tile.tensor.stored, tile.box, dtype, worker_);
  return {plain_encoding(dtype),
          {{values}, tile.columns() * size_of(dtype)},
          {},
          tile.rows(),
          tile.columns()};
}

void Encoder::encode_tile(const Tile& tile, Losses* losses) {
  const StoredTensor& stored = *tile.tensor.stored;
  const std::vector<Piece> pieces = stored.pieces_in(tile.box);
  const SourceLines all = load(tile, pieces);
  const auto some = [&](int64_t first, int64_t count, int64_t step) {
    return SourceLines{
        all.encoding, {{all.values.line(first)}, step * all.values.stride}, {}, count, all.length};
  };
  const std::byte* base = has_base_ ? gather_box(stored, tile.box, DType::kF32, base_) : nullptr;

  // Each piece is whole rows, and an FP8 tensor has only one.
  for (const Piece& piece : pieces) {
    const Range lines{piece.origin[piece.origin.size() - 2], piece.region[kRow].size};
    const int64_t step = piece.along[kRow].step;
    Losses::Sums sums;
    const auto encode = [&](auto to_fp8, auto to_mxfp4) {
      const std::optional<Fp8Block> block = tile.tensor.block;
      if (!block) {
        return to_mxfp4(some(lines.begin, lines.size, step),
                        {{tile.codes.line(lines.begin)}, step * tile.codes.stride},
                        {{tile.scales.line(lines.begin)}, step * tile.scales.stride}, sums.loss);
      }
      bool all_encoded = true;
      for (int64_t row = 0; row < tile.rows(); row += block->rows) {
        all_encoded &=
            to_fp8(some(row, std::min(block->rows, tile.rows() - row), 1),
                   {block->columns, tile.tensor.power_of_two_scales},
                   {{tile.codes.line(row)}, tile.codes.stride}, tile.scales.line(row / block->rows),
                   losses == nullptr ? nullptr : &sums.loss);
      }
      return all_encoded;
    };
    bool encoded = encode(encode_fp8, encode_mxfp4);
    // The SIMD kernels sum squares in f32, which overflows from 2e19 on. Their twins use doubles.
    if (encoded && losses != nullptr && !std::isfinite(sums.loss.values + sums.loss.errors)) {
      sums.loss = {};
      encoded = encode(scalar::encode_fp8, scalar::encode_mxfp4);
    }
    const Parameter& parameter = source_.model()[piece.parameter];
    if (!encoded) {
      fail_unencodable(parameter.per_expert ? fmt::format("{}, expert {},", parameter.name,
                                                          piece.region[kExpert].begin)
                                            : parameter.name);
    }
    if (base != nullptr) {
      sums.survival =
          measure_survival(tile, lines, step, reinterpret_cast<const float*>(all.values.line(0)),
                           reinterpret_cast<const float*>(base));
    }
    if (losses != nullptr) losses->add(std::string(parameter.local_name()), sums);
  }
}

Survival Encoder::measure_survival(const Tile& tile, Range lines, int64_t step, const float* tuned,
                                   const float* base) {
  const auto columns = static_cast<size_t>(tile.columns());
  decoded_.resize(columns);
  auto* out = reinterpret_cast<std::byte*>(decoded_.data());
  std::vector<float> scales;
  Survival survival;
  for (int64_t row = lines.begin; row < lines.begin + lines.size * step; row += step) {
    if (const std::optional<Fp8Block> block = tile.tensor.block) {
      scales.resize(static_cast<size_t>(ceil_div(tile.columns(), block->columns)));
      std::memcpy(scales.data(), tile.scales.line(row / block->rows),
                  scales.size() * sizeof(float));
      decode_fp8({{tile.codes.line(row), columns}, scales.data(), block->columns}, out);
    } else {
      std::ignore = convert_lines({Encoding::kMxfp4,
                                   {{tile.codes.line(row)}},
                                   {{tile.scales.line(row)}},
                                   1,
                                   tile.columns()},
                                  DType::kF32, {{out}});
    }
    const std::span<const float> start(base + row * columns, columns);
    const Survival before = survival;
    add_survival(start, tuned + row * columns, decoded_.data(), survival);
    if (!std::isfinite(survival.update + survival.left)) {
      survival = before;
      scalar::add_survival(start, tuned + row * columns, decoded_.data(), survival);
    }
  }
  return survival;
}

void encode_mxfp4_experts(std::span<const std::byte> values, DType dtype, const Dims& shape,
                          std::span<std::byte> codes, std::span<std::byte> scales, Runner& runner) {
  const int64_t count = volume(shape);
  if (shape.size() != 3 || shape[1] % kMxfp4Block != 0 || !is_weight_dtype(dtype) ||
      std::ssize(values) != count * size_of(dtype) || std::ssize(codes) * 2 != count ||
      std::ssize(scales) * kMxfp4Block != count) {
    fail("{} experts of shape {} are not whole MXFP4 blocks", name_of(dtype), to_string(shape));
  }
  const int64_t inputs = shape[1];
  const int64_t outputs = shape[2];
  const DType exact = dtype == DType::kBF16 ? dtype : DType::kF32;
  const int64_t bands = ceil_div(inputs, kTileLines);
  const int workers = runner.workers_for(kTileLines * outputs * size_of(exact));
  std::vector<Buffer> buffers(static_cast<size_t>(workers));
  runner.for_each(shape[0] * bands, workers, [&](int64_t task, size_t worker) {
    const int64_t expert = task / bands;
    const Range band = intersect({0, inputs}, {task % bands * kTileLines, kTileLines});
    const int64_t stride = band.size * size_of(exact);
    std::byte* turned = buffers[worker].reserve(outputs * kTileLines * size_of(exact));
    const std::byte* from =
        values.data() + (expert * inputs + band.begin) * outputs * size_of(dtype);
    std::ignore = transpose_lines(
        {plain_encoding(dtype), {{from}, outputs * size_of(dtype)}, {}, band.size, outputs}, exact,
        {{turned}, stride});
    const int64_t first = expert * outputs * inputs + band.begin;
    Loss loss;
    if (!encode_mxfp4({plain_encoding(exact), {{turned}, stride}, {}, outputs, band.size},
                      {{codes.data() + first / 2}, inputs / 2},
                      {{scales.data() + first / kMxfp4Block}, inputs / kMxfp4Block}, loss)) {
      fail_unencodable(fmt::format("expert {}", expert));
    }
  });
}

}  // namespace reloom
