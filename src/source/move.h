#pragma once

#include <array>
#include <optional>
#include <vector>

#include "source/source.h"

namespace reloom {

// In place of a plane's number: the values themselves.
constexpr size_t kValues = SIZE_MAX;

// A region of a parameter, wanted in memory with these strides.
struct Request {
  size_t parameter = Piece::kPadding;  // Padding asks for zeros.
  Region region;
  std::byte* to = nullptr;
  std::array<int64_t, 3> strides{};  // By Axis, in elements.
  DType dtype = DType::kF32;
  // With a plane, its cells are copied as u8. They lie side by side along a row, and the other
  // strides are between lines of cells. The region must be whole blocks of each fragment.
  size_t plane = kValues;
  float shift = 0;  // Added to each value.
};

// A strided copy of a rectangle, in elements and seen from the source: lines run along the axis
// that is closest to contiguous there.
struct Stride {
  int64_t from = 0;
  int64_t to = 0;
  int64_t lines = 1;
  int64_t length = 1;
  int64_t from_line = 0;
  int64_t from_step = 1;
  int64_t to_line = 0;
  int64_t to_step = 1;
};

// From a piece, in a tensor with `strides`, to `region` laid out with `steps`. They may share at
// most one expert.
std::optional<Stride> stride_between(const Piece& piece, const Dims& strides, const Region& region,
                                     const std::array<int64_t, 3>& steps);

// A stride from one chunk to memory.
struct Move {
  // Two moves whose elements alternate, on either side, are run as one with two ways. Then each
  // source byte is read once and each target line written whole.
  enum class Ways : std::uint8_t { kOne, kAlternateLines, kAlternateValues };

  struct Way {
    const SourceChunk* values = nullptr;
    const SourceChunk* scales = nullptr;  // If the move decodes MXFP4.
    int64_t first = 0;                    // In elements of the chunk, or in values if it decodes.
    std::byte* to = nullptr;
  };

  std::array<Way, 2> way{};
  Ways ways = Ways::kOne;
  int64_t lines = 1;   // Of each way.
  int64_t length = 1;  // Of each way.
  // Distances from line to line and from value to value, in elements.
  int64_t from_line = 0;
  int64_t from_step = 1;
  int64_t to_line = 0;
  int64_t to_step = 1;
  DType from_dtype = DType::kBF16;
  DType to_dtype = DType::kBF16;
  float shift = 0;                     // Added in f32.
  const CodedTensor* coded = nullptr;  // If the chunk is its decoded values.

  [[nodiscard]] bool decodes() const { return way[0].scales != nullptr; }
  // Whether the two ways alternate in one chunk, `distance` elements apart.
  [[nodiscard]] bool source_alternates(int64_t distance) const {
    return way[0].values == way[1].values && 2 * (way[1].first - way[0].first) == distance;
  }
  // Whether the two ways alternate in memory, `distance` elements apart.
  [[nodiscard]] bool target_alternates(int64_t distance) const {
    return 2 * (way[1].to - way[0].to) == distance * size_of(to_dtype);
  }
  // Whether lines start and end on whole blocks, as the kernels need.
  [[nodiscard]] bool whole_blocks() const;
};

// Whether the kernels can take the chunk's bytes where they lie.
inline bool in_place(const SourceChunk& chunk) {
  return chunk.blob().data() != nullptr && !chunk.payload().checksum;
}

Move make_move(const Stride& stride, const SourceChunk* values, const SourceChunk* scales,
               std::byte* to, DType dtype);

// Adds the move for the part of the request that the fragment holds, if it holds any.
void add_move(const Fragment& fragment, const Request& request, std::vector<Move>& moves);

// Joins the moves that alternate, where a kernel can run them together.
void pair_moves(std::vector<Move>& moves);

}  // namespace reloom
