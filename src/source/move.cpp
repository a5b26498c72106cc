#include "source/move.h"

#include <tuple>

#include "source/indices.h"

namespace reloom {
namespace {

// Of the chunk's elements, or of the values that they decode to.
Dims chunk_strides(const Fragment& fragment) {
  return fragment.coded != nullptr ? row_major_strides(fragment.coded->stored->shape)
                                   : fragment.values->payload().strides;
}

Move move_of_cells(const Fragment& fragment, const Request& request) {
  const std::optional<Piece> part = fragment.piece.within(request.region);
  const CodedTensor* coded = fragment.coded;
  if (!part || coded == nullptr ||
      !lies_on_blocks(*part, coded->stored->shape, coded->codec().planes[request.plane])) {
    fail("tensor {} cannot be moved as whole blocks", fragment.values->tensor_name());
  }
  const auto& [chunk, grid] = coded->planes[request.plane];
  const auto skipped = [&](Axis axis) {
    return part->region[axis].begin - request.region[axis].begin;
  };
  std::byte* to = request.to + skipped(kExpert) * request.strides[kExpert] +
                  skipped(kRow) / grid.block.rows * request.strides[kRow] +
                  skipped(kColumn) / grid.block.columns * grid.cell_bytes;
  return {
      .way = {{{chunk, nullptr, grid.offset(coded->stored->shape, part->origin), to}}},
      .lines = ceil_div(part->region[kRow].size, grid.block.rows),
      .length = ceil_div(part->region[kColumn].size, grid.block.columns) * grid.cell_bytes,
      .from_line = part->along[kRow].step * grid.line_bytes(),
      .to_line = request.strides[kRow],
      .from_dtype = DType::kU8,
      .to_dtype = DType::kU8,
  };
}

// All that two ways must share. Lines in memory are used where they lie and others are packed as
// they are read, so the two kinds do not mix.
auto geometry(const Move& move) {
  return std::tuple(move.ways, move.lines, move.length, move.from_line, move.from_step,
                    move.to_line, move.to_step, move.from_dtype, move.to_dtype, move.decodes(),
                    in_place(*move.way[0].values));
}

bool try_pair(Move& first, const Move& second) {
  if (first.ways != Move::Ways::kOne || geometry(first) != geometry(second)) return false;
  if (first.shift != 0 || second.shift != 0) return false;
  if (first.coded != nullptr || second.coded != nullptr) return false;
  if (recodes_indices(first.from_dtype, first.to_dtype)) return false;
  Move pair = first;
  pair.way[1] = second.way[0];
  if (!pair.whole_blocks() || !second.whole_blocks()) return false;
  if (pair.from_step == 1) {
    const bool copies = pair.to_step == 1 && pair.source_alternates(pair.from_line);
    const bool transposes =
        is_weight_dtype(pair.to_dtype) && pair.to_line == 2 && pair.target_alternates(2);
    if (!copies && !transposes) return false;
    pair.ways = Move::Ways::kAlternateLines;
  } else {
    const bool copies = pair.to_step == 2 && pair.target_alternates(2);
    const bool transposes = is_weight_dtype(pair.to_dtype) && pair.to_line == 1;
    if (pair.from_step != 2 || !pair.source_alternates(2) || (!copies && !transposes)) return false;
    pair.ways = Move::Ways::kAlternateValues;
  }
  first = pair;
  return true;
}

// Moves that alternate are neighbours in the order of one side or the other.
template <typename Key>
void pair_neighbours(std::vector<Move>& moves, Key key) {
  std::ranges::sort(moves, {}, key);
  size_t kept = 0;
  for (const Move& move : moves) {
    if (kept == 0 || !try_pair(moves[kept - 1], move)) moves[kept++] = move;
  }
  moves.resize(kept);
}

}  // namespace

bool Move::whole_blocks() const {
  return !decodes() || (way[0].first % kMxfp4Block == 0 && length % kMxfp4Block == 0);
}

std::optional<Stride> stride_between(const Piece& piece, const Dims& strides, const Region& region,
                                     const std::array<int64_t, 3>& steps) {
  Region part;
  std::array<int64_t, 3> from{};
  int64_t first = piece.offset(strides);
  int64_t target = 0;
  for (const Axis axis : kAxes) {
    part[axis] = intersect(piece.region[axis], region[axis]);
    if (part[axis].size <= 0) return std::nullopt;
    from[axis] = piece.stride(axis, strides);
    first += (part[axis].begin - piece.region[axis].begin) * from[axis];
    target += (part[axis].begin - region[axis].begin) * steps[axis];
  }
  const bool by_column = piece.along[kColumn].axis == Along::kNowhere || from[kRow] < from[kColumn];
  const Axis along = by_column ? kRow : kColumn;
  const Axis across = by_column ? kColumn : kRow;
  return Stride{first,        target,      part[across].size, part[along].size,
                from[across], from[along], steps[across],     steps[along]};
}

Move make_move(const Stride& stride, const SourceChunk* values, const SourceChunk* scales,
               std::byte* to, DType dtype) {
  return {
      .way = {{{values, scales, stride.from, to + stride.to * size_of(dtype)}}},
      .lines = stride.lines,
      .length = stride.length,
      .from_line = stride.from_line,
      .from_step = stride.from_step,
      .to_line = stride.to_line,
      .to_step = stride.to_step,
      .from_dtype = values->dtype(),
      .to_dtype = dtype,
  };
}

void add_move(const Fragment& fragment, const Request& request, std::vector<Move>& moves) {
  const auto meets = [&](Axis axis) {
    return intersect(fragment.piece.region[axis], request.region[axis]).size > 0;
  };
  if (!std::ranges::all_of(kAxes, meets)) return;  // Before the strides, which may cost a read.
  if (request.plane != kValues) return moves.push_back(move_of_cells(fragment, request));
  const auto stride =
      stride_between(fragment.piece, chunk_strides(fragment), request.region, request.strides);
  if (!stride) return;
  moves.push_back(
      make_move(*stride, fragment.values, fragment.scales(), request.to, request.dtype));
  moves.back().shift = request.shift - fragment.shift;
  if (!moves.back().decodes()) moves.back().coded = fragment.coded;
}

void pair_moves(std::vector<Move>& moves) {
  pair_neighbours(moves, [](const Move& move) { return move.way[0].to; });
  // Last, so that the moves also read each chunk in order.
  pair_neighbours(moves, [](const Move& move) {
    return std::pair(move.way[0].values->index(), move.way[0].first);
  });
}

}  // namespace reloom
