#include "source/gatherer.h"

#include <cstring>
#include <tuple>

#include "source/indices.h"

namespace reloom {
namespace {

using Ways = Move::Ways;

// A slab of this size stays in a core's own cache between the read and the kernel.
constexpr int64_t kSlabBytes = 384 * kKiB;
// A transposition needs this many lines at once, so that it writes several cache lines in a row.
constexpr int64_t kTransposedLines = 128;
constexpr int64_t kLongestTransposedLine = 12 * kKiB;
// Reading through a gap this small costs less than another system call.
constexpr int64_t kLargestGap = 4 * kKiB;

// Decoded to f32 at once, so that the kernel which narrows them finds them in the nearest cache.
constexpr int64_t kDecodedValues = 4 * kKiB;

// What some of a move's lines and values span in a matrix of its coded tensor.
struct Footprint {
  int64_t matrix = 0;
  Range rows;
  Range columns;
  int64_t row_step = 1;
};

Footprint footprint_of(const Move& move, Range lines, Range values) {
  const Block size = matrix_size(move.coded->stored->shape);
  const int64_t step = move.lines == 1 ? 1 : move.from_line / size.columns;
  const int64_t line = move.way[0].first / size.columns + lines.begin * step;
  return {line / size.rows,
          {line % size.rows, (lines.size - 1) * step + 1},
          {move.way[0].first % size.columns + values.begin * move.from_step,
           (values.size - 1) * move.from_step + 1},
          step};
}

// Whether its lines are parts of rows of one matrix.
bool is_rectangle(const Move& move) {
  const Block size = matrix_size(move.coded->stored->shape);
  const Footprint all = footprint_of(move, {0, move.lines}, {0, move.length});
  return move.from_step > 0 && all.row_step > 0 &&
         (move.lines == 1 || move.from_line % size.columns == 0) && all.rows.end() <= size.rows &&
         all.columns.end() <= size.columns;
}

int64_t source_bytes(const Move& move, int64_t elements) {
  return move.decodes() ? ceil_div(elements, 2) : elements * size_of(move.from_dtype);
}

bool reads_through_gaps(int64_t line_bytes, int64_t stride) {
  return stride - line_bytes <= kLargestGap;
}

// Whether the source's lines stay lines in the target.
bool keeps_lines(const Move& move) {
  if (move.ways == Ways::kAlternateValues) return move.to_step == 2 && move.target_alternates(2);
  return move.to_step == 1;
}

bool fits_kernels(const Move& move) {
  if (move.ways != Ways::kOne) return true;
  if (move.shift != 0) return false;
  return move.from_step == 1 && move.whole_blocks() && (move.to_step == 1 || move.to_line == 1);
}

// One of two interleaved matrices, transposed without the other.
bool transposes_every_other(const Move& move) {
  return move.ways == Ways::kOne && !move.decodes() && move.from_step == 2 && move.to_line == 1 &&
         move.lines > 1 && is_weight_dtype(move.to_dtype) && move.shift == 0;
}

// Transposes both into `scratch`, a strip at a time, and copies the wanted lines from there.
bool transpose_every_other(const SourceLines& in, const Move& move, std::byte* to,
                           Buffer& scratch) {
  constexpr int64_t kStripLines = 128;
  constexpr int64_t kStripValues = 64;
  const int64_t size = size_of(move.to_dtype);
  const int64_t stride = kStripLines * size;
  std::byte* turned = scratch.reserve(kStripValues * stride);
  bool in_range = true;
  for (int64_t line = 0; line < in.count; line += kStripLines) {
    for (int64_t value = 0; value < in.length; value += kStripValues) {
      SourceLines strip = in;
      strip.values.base[0] = in.values.line(line) + value * size_of(move.from_dtype);
      strip.count = std::min(kStripLines, in.count - line);
      strip.length = std::min(kStripValues, in.length - value);
      in_range &= transpose_lines(strip, move.to_dtype, {{turned}, stride});
      for (int64_t index = 0; index < strip.length; index += 2) {
        std::memcpy(to + ((value + index) / 2 * move.to_step + line) * size,
                    turned + index * stride, static_cast<size_t>(strip.count * size));
      }
    }
  }
  return in_range;
}

template <size_t kSize>
void copy_strided(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                  int64_t count) {
  constexpr auto kBytes = static_cast<int64_t>(kSize);
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_step * kBytes, from + i * from_step * kBytes, kSize);
  }
}

// One line, as f32 in `scratch`.
SourceLines shifted(const SourceLines& line, float shift, std::byte* scratch) {
  std::ignore = convert_lines(line, DType::kF32, {{scratch}});
  for (float& value : std::span(reinterpret_cast<float*>(scratch), line.length)) value += shift;
  return {Encoding::kF32, {{scratch}}, {}, 1, line.length};
}

// For what no kernel takes: integers, and a codec's cells. `count` of each line are wanted.
void copy_bytes(const Move& move, const SourceLines& in, int64_t count,
                const Lines<std::byte>& out) {
  const int64_t size = size_of(move.to_dtype);
  const bool whole = fits_kernels(move) && keeps_lines(move);
  const auto copy = size < 4 ? (size == 1 ? copy_strided<1> : copy_strided<2>)
                             : (size == 4 ? copy_strided<4> : copy_strided<8>);
  for (int64_t line = 0; line < in.count; ++line) {
    if (whole) {
      std::memcpy(out.line(line), in.values.line(line), static_cast<size_t>(in.length * size));
    } else {
      copy(in.values.line(line), move.from_step, out.base[0] + line * move.to_line * size,
           move.to_step, count);
    }
  }
}

void recode_lines(const Move& move, const SourceLines& in, int64_t count, std::byte* to) {
  const int64_t from_step = move.from_step * size_of(move.from_dtype);
  for (int64_t line = 0; line < in.count; ++line) {
    for (int64_t i = 0; i < count; ++i) {
      std::byte* place = to + (line * move.to_line + i * move.to_step) * size_of(move.to_dtype);
      if (!recode_index(in.values.line(line) + i * from_step, move.from_dtype, place,
                        move.to_dtype)) {
        fail("tensor {} holds a value that is no index", move.way[0].values->tensor_name());
      }
    }
  }
}

void check_dtypes(const Move& move) {
  if (recodes_indices(move.from_dtype, move.to_dtype)) return;
  const bool converts = is_weight_dtype(move.from_dtype) || move.decodes();
  if (converts ? is_weight_dtype(move.to_dtype) : move.from_dtype == move.to_dtype) return;
  fail("tensor {} is {}, which cannot be read as {}", move.way[0].values->tensor_name(),
       name_of(move.from_dtype), name_of(move.to_dtype));
}

void refuse_nan_scales(const Move& move, const SourceLines& in) {
  constexpr int kNanScale = 0xFF;
  for (int64_t line = 0; line < in.count; ++line) {
    const auto blocks = static_cast<size_t>(in.length / kMxfp4Block);
    if (std::memchr(in.scales.line(line), kNanScale, blocks) == nullptr) continue;
    const size_t way = move.ways == Ways::kAlternateLines ? static_cast<size_t>(line & 1) : 0;
    fail("tensor {} holds the scale byte 255, which decodes to NaN",
         move.way[way].scales->tensor_name());
  }
}

void fill_zeros(const Request& request) {
  const int64_t size = size_of(request.dtype);
  const auto& [experts, rows, columns] = request.region;
  const bool contiguous = request.strides[kColumn] == 1;
  for (int64_t expert = 0; expert < experts.size; ++expert) {
    for (int64_t row = 0; row < rows.size; ++row) {
      const int64_t first = expert * request.strides[kExpert] + row * request.strides[kRow];
      for (int64_t column = 0; column < (contiguous ? 1 : columns.size); ++column) {
        std::memset(request.to + (first + column * request.strides[kColumn]) * size, 0,
                    static_cast<size_t>((contiguous ? columns.size : 1) * size));
      }
    }
  }
}

}  // namespace

std::vector<Worker> make_workers(int count, CheckedReader& reader) {
  std::vector<Worker> workers;
  workers.reserve(static_cast<size_t>(count));
  for (int i = 0; i < count; ++i) workers.push_back({Gatherer(reader)});
  return workers;
}

// Counted within each way.
struct Gatherer::Slab {
  Range lines;
  Range values;
};

void Gatherer::gather(std::span<const Request> requests) {
  moves_.clear();
  for (const Request& request : requests) {
    if (request.parameter == Piece::kPadding) {
      fill_zeros(request);
      continue;
    }
    if (!reader_->source().flaws(request.parameter).missing.empty())
      reader_->source().require_flawless();
    const Range experts = request.region[kExpert];
    for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
      for (const Fragment& fragment : reader_->source().fragments(request.parameter, expert)) {
        add_move(fragment, request, moves_);
      }
    }
  }
  run_moves(moves_);
}

std::optional<SourceLines> Gatherer::view(size_t parameter, const Region& region) {
  const auto fragments = reader_->source().fragments(parameter, region[kExpert].begin);
  moves_.clear();
  for (const Fragment& fragment : fragments) {
    if (!in_place(*fragment.values) || fragment.piece.transposed()) return std::nullopt;
    add_move(fragment, {parameter, region}, moves_);
  }
  if (moves_.size() != 1) return std::nullopt;
  const Move& move = moves_.front();
  if (!move.decodes() && !is_weight_dtype(move.from_dtype)) return std::nullopt;
  const bool has_lines = move.from_step == 1 && move.whole_blocks() && move.shift == 0 &&
                         move.lines == region[kRow].size && move.length == region[kColumn].size;
  if (!has_lines || (move.decodes() && !in_place(*move.way[0].scales))) return std::nullopt;
  return load(move, {{0, move.lines}, {0, move.length}});
}

void Gatherer::run_moves(std::vector<Move>& moves) {
  pair_moves(moves);
  for (const Move& move : moves) run(move);
}

void Gatherer::read(const SourceChunk& chunk, int64_t offset, std::span<std::byte> out) {
  read_chunk(reader_, chunk, offset, out);
}

void Gatherer::gather(const Fragment& fragment, const Request& request) {
  moves_.clear();
  add_move(fragment, request, moves_);
  run_moves(moves_);
}

void Gatherer::run(const Move& move) {
  check_dtypes(move);
  if (move.coded != nullptr && is_rectangle(move)) return run_decoded(move);
  const Move::Way& way = move.way[0];
  const int64_t ways = move.ways == Ways::kOne ? 1 : 2;
  const int64_t size = size_of(move.to_dtype);
  // Bytes that keep their order need no slab.
  const int64_t run_length = move.length * (move.ways == Ways::kAlternateValues ? 2 : 1);
  const int64_t line_length = move.length * ways;
  const bool lines_in_order =
      move.ways != Ways::kAlternateLines ||
      (move.source_alternates(2 * run_length) && move.target_alternates(2 * run_length));
  if (!move.decodes() && move.from_dtype == move.to_dtype && fits_kernels(move) &&
      keeps_lines(move) && lines_in_order &&
      (move.lines == 1 || (move.from_line == line_length && move.to_line == line_length))) {
    read(*way.values, way.values->payload().offset + way.first * size,
         {way.to, static_cast<size_t>(move.lines * line_length * size)});
    return;
  }

  const bool transposes =
      (fits_kernels(move) && !keeps_lines(move)) || transposes_every_other(move);
  const int64_t longest_line = transposes ? kLongestTransposedLine : kSlabBytes / 8;
  const int64_t block_bytes =
      source_bytes(move, kMxfp4Block * std::max<int64_t>(move.from_step, 1));
  const int64_t most_values =
      std::min(move.length, std::max<int64_t>(longest_line / block_bytes * kMxfp4Block, 1));
  const int64_t line_ways = move.ways == Ways::kAlternateLines ? 2 : 1;
  const int64_t line_bytes = source_bytes(move, most_values * std::max<int64_t>(move.from_step, 1));
  const int64_t stride = source_bytes(move, move.from_line);
  const int64_t held = std::clamp(stride, line_bytes, line_bytes + kLargestGap) * line_ways;
  int64_t most_lines = std::max<int64_t>(kSlabBytes / held, 1);
  if (transposes) most_lines = round_up(most_lines, kTransposedLines / line_ways);

  for (int64_t line = 0; line < move.lines; line += most_lines) {
    for (int64_t value = 0; value < move.length; value += most_values) {
      const Slab slab{{line, std::min(most_lines, move.lines - line)},
                      {value, std::min(most_values, move.length - value)}};
      const SourceLines in = load(move, slab);
      if (move.decodes() && reader_ != nullptr && !reader_->source().is_tolerant()) {
        refuse_nan_scales(move, in);
      }
      store(move, slab, in);
    }
  }
}

void Gatherer::run_decoded(const Move& move) {
  const bool transposes = !keeps_lines(move);
  const Footprint all = footprint_of(move, {0, move.lines}, {0, move.length});
  const Block most =
      Decoder::window_size(*move.coded, {all.rows.size, all.columns.size}, transposes);
  const int64_t most_lines = ceil_div(most.rows, all.row_step);
  const int64_t most_values = ceil_div(most.columns, move.from_step);
  for (int64_t line = 0; line < move.lines; line += most_lines) {
    for (int64_t value = 0; value < move.length; value += most_values) {
      const Slab slab{{line, std::min(most_lines, move.lines - line)},
                      {value, std::min(most_values, move.length - value)}};
      const Footprint part = footprint_of(move, slab.lines, slab.values);
      decoder_.hold(*move.coded, part.matrix, part.rows, part.columns);
      const int64_t step =
          transposes ? kTransposedLines : ceil_div(kDecodedValues, part.columns.size);
      for (int64_t first = line; first < slab.lines.end(); first += step) {
        decode_slab(move, {{first, std::min(step, slab.lines.end() - first)}, slab.values});
      }
    }
  }
}

void Gatherer::decode_slab(const Move& move, const Slab& slab) {
  const Footprint part = footprint_of(move, slab.lines, slab.values);
  const bool as_it_is = move.to_dtype == DType::kF32 && fits_kernels(move) && keeps_lines(move);
  if (as_it_is && decoder_.columns() == part.columns) {
    const int64_t size = size_of(DType::kF32);
    std::byte* to = move.way[0].to + (slab.lines.begin * move.to_line + slab.values.begin) * size;
    return decoder_.decode(part.rows, part.row_step, {{to}, move.to_line * size});
  }
  store(move, slab, decoder_.decode(part.rows, part.row_step, part.columns, values_[0]));
}

void Gatherer::store(const Move& move, const Slab& slab, const SourceLines& in) {
  const int64_t size = size_of(move.to_dtype);
  const int64_t offset =
      (slab.lines.begin * move.to_line + slab.values.begin * move.to_step) * size;
  const bool keeps = keeps_lines(move);
  Lines<std::byte> out{{move.way[0].to + offset}, (keeps ? move.to_line : move.to_step) * size};
  if (move.ways == (keeps ? Ways::kAlternateLines : Ways::kAlternateValues)) {
    out.ways = 2;
    out.base[1] = move.way[1].to + offset;
  }

  bool in_range = true;
  if (recodes_indices(move.from_dtype, move.to_dtype)) {
    recode_lines(move, in, slab.values.size, out.base[0]);
  } else if (transposes_every_other(move)) {
    in_range = transpose_every_other(in, move, out.base[0], converted_);
  } else if (!is_weight_dtype(move.to_dtype)) {
    copy_bytes(move, in, slab.values.size, out);
  } else if (!fits_kernels(move)) {
    in_range = scatter(move, slab, in, out.base[0]);
  } else {
    in_range = (keeps ? convert_lines : transpose_lines)(in, move.to_dtype, out);
  }
  if (!in_range) {
    fail("tensor {} has values too large for {}; choose a wider dtype",
         move.way[0].values->tensor_name(), name_of(move.to_dtype));
  }
}

// The slab's lines, each from its first value to its last with all between, and in whole blocks.
SourceLines Gatherer::load(const Move& move, const Slab& slab) {
  const bool two_ways = move.ways == Ways::kAlternateLines;
  const bool shared_read = two_ways && move.source_alternates(move.from_line);
  const int64_t start = slab.lines.begin * move.from_line + slab.values.begin * move.from_step;
  const int64_t block = move.decodes() ? kMxfp4Block : 1;
  const int64_t lead = (move.way[0].first + start) % block;
  const int64_t last_way = move.ways == Ways::kAlternateValues ? 1 : 0;

  SourceLines in;
  in.encoding = move.decodes() ? Encoding::kMxfp4 : plain_encoding(move.from_dtype);
  in.count = slab.lines.size * (two_ways ? 2 : 1);
  in.length = round_up(lead + (slab.values.size - 1) * move.from_step + last_way + 1, block);
  const int64_t lines = shared_read ? in.count : slab.lines.size;
  const int64_t stride = shared_read ? move.from_line / 2 : move.from_line;

  for (size_t index = 0; index < (two_ways && !shared_read ? 2U : 1U); ++index) {
    const Move::Way& way = move.way[index];
    const int64_t first = way.first + start - lead;
    const auto keep = [&](Lines<const std::byte>& all, const Lines<const std::byte>& loaded) {
      all.base[index] = loaded.base[0];
      all.stride = loaded.stride;
      all.ways = static_cast<int>(index) + 1;
    };
    keep(in.values,
         load_lines(*way.values, source_bytes(move, first), lines, source_bytes(move, in.length),
                    source_bytes(move, stride), values_[index]));
    if (way.scales != nullptr) {
      keep(in.scales, load_lines(*way.scales, first / block, lines, in.length / block,
                                 stride / block, scales_[index]));
    }
  }
  return in;
}

Lines<const std::byte> Gatherer::load_lines(const SourceChunk& chunk, int64_t offset, int64_t lines,
                                            int64_t line_bytes, int64_t stride, Buffer& buffer) {
  const Payload& payload = chunk.payload();
  const int64_t start = payload.offset + offset;
  const int64_t span = (lines - 1) * stride + line_bytes;
  if (in_place(chunk)) {
    chunk.blob().check_range(start, span);
    return {{chunk.blob().data() + start}, stride};
  }
  if (reads_through_gaps(line_bytes, stride)) {
    std::byte* data = buffer.reserve(std::max(span, kSlabBytes));
    read(chunk, start, {data, static_cast<size_t>(span)});
    return {{data}, stride};
  }
  std::byte* data = buffer.reserve(std::max(lines * line_bytes, kSlabBytes));
  for (int64_t line = 0; line < lines; ++line) {
    read(chunk, start + line * stride, {data + line * line_bytes, static_cast<size_t>(line_bytes)});
  }
  return {{data}, line_bytes};
}

// For any strides at all: converts each line whole, then picks its values out one by one.
bool Gatherer::scatter(const Move& move, const Slab& slab, SourceLines in, std::byte* to) {
  const int64_t size = size_of(move.to_dtype);
  const int64_t lead = move.decodes() ? (move.way[0].first + slab.values.begin) % kMxfp4Block : 0;
  const int64_t wide_bytes = move.shift != 0 ? in.length * size_of(DType::kF32) : 0;
  std::byte* wide = converted_.reserve(wide_bytes + in.length * size);
  std::byte* line = wide + wide_bytes;
  const auto copy = size == 2 ? copy_strided<2> : copy_strided<4>;
  in.count = 1;
  bool in_range = true;
  for (int64_t index = 0; index < slab.lines.size; ++index) {
    SourceLines one = in;
    one.values.base[0] = in.values.line(index);
    if (move.decodes()) one.scales.base[0] = in.scales.line(index);
    if (move.shift != 0) one = shifted(one, move.shift, wide);
    in_range &= convert_lines(one, move.to_dtype, {{line}});
    copy(line + lead * size, move.from_step, to + index * move.to_line * size, move.to_step,
         slab.values.size);
  }
  return in_range;
}

}  // namespace reloom
