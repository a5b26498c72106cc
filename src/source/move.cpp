#include "source/move.h"

#include <tuple>

namespace reloom {
namespace {

// Of the chunk's elements; for MXFP4, of its values.
Dims chunk_strides(const Fragment& fragment) {
  if (fragment.scales == nullptr) return fragment.values->payload().strides;
  Dims shape = fragment.scales->box().shape;
  shape.back() *= kMxfp4Block;
  return row_major_strides(shape);
}

// Makes a move of MXFP4 values into one of their codes or scales, as they are.
void keep_packed(const Fragment& fragment, Plane plane, Move& move) {
  if (fragment.scales == nullptr || !move.whole_blocks()) {
    fail("tensor {} cannot be moved as whole MXFP4 blocks", fragment.values->tensor_name());
  }
  const int64_t share = values_per_element(plane);
  Move::Way& way = move.way[0];
  way = {plane == Plane::kCodes ? way.values : way.scales, nullptr, way.first / share, way.to};
  move.length /= share;
  move.from_line /= share;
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
  Move pair = first;
  pair.way[1] = second.way[0];
  if (!pair.whole_blocks() || !second.whole_blocks()) return false;
  if (pair.from_step == 1) {
    const bool copies = pair.to_step == 1 && pair.source_alternates(pair.from_line);
    const bool transposes = pair.to_line == 2 && pair.target_alternates(2);
    if (!copies && !transposes) return false;
    pair.ways = Move::Ways::kAlternateLines;
  } else {
    const bool copies = pair.to_step == 2 && pair.target_alternates(2);
    const bool transposes = pair.to_line == 1;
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
                                     const std::array<int64_t, 3>& steps, int64_t share) {
  Region part;
  std::array<int64_t, 3> from{};
  int64_t first = piece.offset(strides);
  int64_t target = 0;
  for (const Axis axis : kAxes) {
    part[axis] = intersect(piece.region[axis], region[axis]);
    if (part[axis].size <= 0) return std::nullopt;
    from[axis] = piece.stride(axis, strides);
    first += (part[axis].begin - piece.region[axis].begin) * from[axis];
    const int64_t skipped = part[axis].begin - region[axis].begin;
    target += (axis == kColumn ? skipped / share : skipped) * steps[axis];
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
  const auto stride = stride_between(fragment.piece, chunk_strides(fragment), request.region,
                                     request.strides, values_per_element(request.plane));
  if (!stride) return;
  Move& move = moves.emplace_back(
      make_move(*stride, fragment.values, fragment.scales, request.to, request.dtype));
  if (request.plane != Plane::kValues) keep_packed(fragment, request.plane, move);
}

void pair_moves(std::vector<Move>& moves) {
  pair_neighbours(moves, [](const Move& move) { return move.way[0].to; });
  // Last, so that the moves also read each chunk in order.
  pair_neighbours(moves, [](const Move& move) {
    return std::pair(move.way[0].values->index(), move.way[0].first);
  });
}

}  // namespace reloom
