// Works through the source in tiles that stay in the first-level cache. A tile is converted into a
// buffer and turned there, a few columns at a time, so memory sees one read and one write.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "base/checked.h"
#include "kernels/kernels.h"
#include "kernels/scalar.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/transpose.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool transpose(const SourceLines& in, DType to, const Lines<std::byte>& out) {
  return scalar::transpose_lines(in, to, out);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::uint8_t;

constexpr int64_t kCacheLine = 64;
constexpr int64_t kLaneBytes = 16;  // Interleaving works within this much of a vector.

// Each output line is on a page of its own, so tiles are tall: one visit writes a long run.
constexpr int64_t kTileColumns = 32;
constexpr int64_t kRunBytes = 512;
static_assert(kTileColumns % kMxfp4Block == 0);

// An output that spans less than this may well stay in the cache for its reader.
constexpr int64_t kStreamingSpan = 2 * kMiB;

int64_t offset_in_cache_line(const std::byte* address) {
  return static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(address) % kCacheLine);
}

// The lines from `first` on, less `skipped` bytes at the start of each.
Lines<const std::byte> lines_from(const Lines<const std::byte>& lines, int64_t first,
                                  int64_t skipped) {
  return {{lines.line(first) + skipped, lines.line(first + lines.ways - 1) + skipped},
          lines.stride,
          lines.ways};
}

int64_t value_bytes(Encoding encoding, int64_t count) {
  return encoding == Encoding::kMxfp4 ? count / 2 : count * size_of(exact_dtype(encoding));
}

SourceLines tile_of(const SourceLines& in, int64_t row, int64_t rows, int64_t column) {
  SourceLines tile = in;
  tile.values = lines_from(in.values, row, value_bytes(in.encoding, column));
  if (in.encoding == Encoding::kMxfp4) {
    tile.scales = lines_from(in.scales, row, column / kMxfp4Block);
  }
  tile.count = rows;
  tile.length = std::min(kTileColumns, in.length - column);
  return tile;
}

// Prefetches a strip's source, which is read in more streams than the hardware follows. The
// requests are spread between the writes, so that the two overlap.
class Lookahead {
 public:
  Lookahead(const SourceLines& in, int64_t row, int64_t rows)
      : lines_(lines_from(in.values, row, 0)),
        rows_(rows),
        line_size_(value_bytes(in.encoding, in.length)),
        step_(value_bytes(in.encoding, rows)) {}

  // Call once for each column that is done.
  HWY_INLINE void advance() {
    for (due_ += step_; due_ >= kCacheLine && offset_ < line_size_; due_ -= kCacheLine) {
      __builtin_prefetch(lines_.line(row_) + offset_, /*write=*/0, /*locality=*/2);
      if (++row_ == rows_) {
        row_ = 0;
        offset_ += kCacheLine;
      }
    }
  }

 private:
  Lines<const std::byte> lines_;
  int64_t rows_;
  int64_t line_size_;
  int64_t step_;     // Source bytes in a column.
  int64_t due_ = 0;  // Bytes that have been used and not made up for.
  int64_t row_ = 0;
  int64_t offset_ = 2 * kCacheLine;
};

// Fills a vector with 16 bytes from each of several places, `kStep` bytes apart.
template <int64_t kStep, typename D>
HWY_INLINE hn::Vec<D> load_lanes(D d, const uint8_t* from) {
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(D())) / kLaneBytes;
  if constexpr (kLanes == 1) {
    return hn::Load(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_lanes<kStep>(half, from + kLanes / 2 * kStep),
                       load_lanes<kStep>(half, from));
  }
}

// Turns the 16 bytes at `from`, in each of a tile's `rows`, into runs of the output.
template <typename T>
HWY_INLINE void turn_columns(const uint8_t* from, int64_t rows, uint8_t* runs) {
  constexpr hn::ScalableTag<T> kValues;
  constexpr hn::ScalableTag<uint8_t> kBytes;
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kSide = kLaneBytes / kSize;
  constexpr int64_t kPitch = kTileColumns * kSize;
  // Each 128-bit lane holds a square of its own, with the rows that follow the last lane's.
  using Square = std::array<hn::Vec<decltype(kValues)>, kSide>;
  for (int64_t row = 0; row < rows; row += hn::MaxLanes(kValues)) {
    Square square;  // Unrolling keeps it in registers.
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kSide; ++i) {
      square[i] =
          hn::BitCast(kValues, load_lanes<kSide * kPitch>(kBytes, from + (row + i) * kPitch));
    }
    // A perfect shuffle rotates the bits of (row, column) by one, so log2(side) of them swap the
    // two.
    HWY_UNROLL(8)
    for (int round = 0; round < std::countr_zero(size_t{kSide}); ++round) {
      const Square last = square;
      HWY_UNROLL(8)
      for (int64_t i = 0; i < kSide / 2; ++i) {
        square[2 * i] = hn::InterleaveLower(kValues, last[i], last[i + kSide / 2]);
        square[2 * i + 1] = hn::InterleaveUpper(kValues, last[i], last[i + kSide / 2]);
      }
    }
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kSide; ++i) {
      hn::Store(hn::BitCast(kBytes, square[i]), kBytes, runs + i * kRunBytes + row * kSize);
    }
  }
}

// Whole cache lines bypass the cache, which spares reading them first.
HWY_INLINE void stream_run(const uint8_t* from, int64_t size, std::byte* to) {
  constexpr hn::ScalableTag<uint8_t> kBytes;
  const int64_t head = std::min(size, (kCacheLine - offset_in_cache_line(to)) % kCacheLine);
  const int64_t tail = size - (size - head) % kCacheLine;
  if (head > 0) std::memcpy(to, from, static_cast<size_t>(head));
  for (int64_t i = head; i < tail; i += hn::MaxLanes(kBytes)) {
    hn::Stream(hn::LoadU(kBytes, from + i), kBytes, reinterpret_cast<uint8_t*>(to + i));
  }
  if (tail < size) std::memcpy(to + tail, from + tail, static_cast<size_t>(size - tail));
}

// The cache lines at a run's ends, if it fills them only in part, do have to be read.
HWY_INLINE void prefetch_ends(const std::byte* run, int64_t size) {
  if (offset_in_cache_line(run) != 0) hwy::Prefetch(run);
  if (offset_in_cache_line(run + size) != 0) hwy::Prefetch(run + size - 1);
}

// Transposes `rows` lines from `row` on, which make one run of each output line.
template <typename T>
bool transpose_strip(const SourceLines& in, int64_t row, int64_t rows, DType to,
                     const Lines<std::byte>& out, bool streaming) {
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kSide = kLaneBytes / kSize;
  // Ragged tiles are turned as if they were whole vectors; the excess is never written out.
  alignas(kCacheLine) std::array<uint8_t, kTileColumns * kRunBytes> buffer{};
  alignas(kCacheLine) std::array<uint8_t, kSide * kRunBytes> runs;
  const Lines<std::byte> buffer_lines{{reinterpret_cast<std::byte*>(buffer.data())},
                                      kTileColumns * kSize};
  const int64_t run_size = rows * kSize;
  Lookahead lookahead(in, row, rows);
  bool fits = true;
  for (int64_t column = 0; column < in.length; column += kTileColumns) {
    const SourceLines tile = tile_of(in, row, rows, column);
    fits &= convert_lines(tile, to, buffer_lines);
    for (int64_t first = 0; first < tile.length; first += kSide) {
      turn_columns<T>(buffer.data() + first * kSize, rows, runs.data());
      for (int64_t i = 0; i < std::min(kSide, tile.length - first); ++i) {
        const int64_t line = column + first + i;
        const uint8_t* run = runs.data() + i * kRunBytes;
        lookahead.advance();
        if (streaming) {
          if (line + kTileColumns < in.length) {
            prefetch_ends(out.line(line + kTileColumns) + row * kSize, run_size);
          }
          stream_run(run, run_size, out.line(line) + row * kSize);
        } else {
          std::memcpy(out.line(line) + row * kSize, run, static_cast<size_t>(run_size));
        }
      }
    }
  }
  return fits;
}

bool transpose(const SourceLines& in, DType to, const Lines<std::byte>& out) {
  const int64_t size = size_of(to);
  const bool streaming = in.length * std::abs(out.stride) >= kStreamingSpan;
  const auto strip = size == 2 ? transpose_strip<std::uint16_t> : transpose_strip<std::uint32_t>;
  bool fits = true;
  for (int64_t row = 0, rows = 0; row < in.count; row += rows) {
    rows = in.count - row;
    // End on a cache line, so that later strips begin on one.
    if (rows * size > kRunBytes) {
      rows = (kRunBytes - offset_in_cache_line(out.line(0) + row * size)) / size;
    }
    fits &= strip(in, row, rows, to, out, streaming);
  }
  if (streaming) hwy::FlushStream();
  return fits;
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(transpose);

bool transpose_lines(const SourceLines& in, DType to, const Lines<std::byte>& out) {
  scalar::check_arguments(in, to);
  return in.length == 0 || HWY_DYNAMIC_DISPATCH(transpose)(in, to, out);
}

}  // namespace reloom
#endif
