#include "kernels/product.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

#include "base/checked.h"
#include "base/made_once.h"
#include "kernels/mxfp4_table.h"
#include "kernels/scalar.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

void multiply_lines(const SourceLines& weights, const Operand& in, float* out, int64_t out_stride) {
  scalar::multiply(weights, in, out, out_stride);
}

void blend_lines(const FloatLines& lines, const float* shares, float* out) {
  scalar::blend(lines, shares, out);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::uint32_t;
using std::uint8_t;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::ScalableTag<uint8_t> kBytes;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr int64_t kGroup = Operand::kGroup;
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;

// A tile's sums and its decoded weights fill the registers, of which there are 32 or 16.
constexpr int kTileRows = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int kTileInputs = 5;
// Every input passes over this many bytes of weights while they are in a core's own cache.
constexpr int64_t kPanelBytes = 256 * kKiB;

// Twice as many neighbouring weights as there are lanes.
struct Pair {
  Floats even;
  Floats odd;
};

constexpr int64_t bytes_of(Encoding encoding, int64_t values) {
  if (encoding == Encoding::kMxfp4) return values / 2;
  return values * (encoding == Encoding::kF32 ? 4 : 2);
}

#if HWY_TARGET == HWY_AVX3

// The 16 values of a block fit one vector, and a permutation heeds only an index's low nibble.
class CodeBook {
 public:
  CodeBook() {
    for (size_t scale = 0; scale < values_.size(); ++scale) {
      const Mxfp4Values& halves = mxfp4_bf16_table()[scale];
      for (size_t code = 0; code < halves.low.size(); ++code) {
        values_[scale][code] =
            std::bit_cast<float>(uint32_t{halves.high[code]} << 24 | halves.low[code] << 16);
      }
    }
  }

  [[nodiscard]] HWY_INLINE Floats look_up(size_t scale, Words codes) const {
    return hn::TableLookupLanes(hn::Load(kFloats, values_[scale].data()),
                                hn::Indices512<float>{codes.raw});
  }

 private:
  alignas(64) std::array<std::array<float, 16>, 256> values_{};
};

#else

// Looks up the two bytes of each bf16, for a whole vector of codes at once, and zips them.
class CodeBook {
 public:
  // The values from `first` on, of a block whose codes start at `from`, as bf16 in memory would be.
  // A vector has room for twice as many codes, so the compiler shares all but the last step between
  // two neighbouring calls.
  [[nodiscard]] HWY_INLINE Words look_up(size_t scale, const uint8_t* from, int64_t first) const {
    constexpr hn::Repartition<std::uint16_t, decltype(kBytes)> kPairs;
    const auto spread = hn::Load(kBytes, &kSpread[first / (4 * kLanes) * (4 * kLanes)]);
    const auto pairs =
        hn::BitCast(kPairs, hn::TableLookupBytesOr0(hn::LoadDup128(kBytes, from), spread));
    const auto codes = hn::BitCast(kBytes, pairs | hn::ShiftLeft<4>(pairs)) & hn::Set(kBytes, 15);
    const auto low = hn::TableLookupBytes(hn::LoadDup128(kBytes, table_[scale].low.data()), codes);
    const auto high =
        hn::TableLookupBytes(hn::LoadDup128(kBytes, table_[scale].high.data()), codes);
    return hn::BitCast(kWords, first % (4 * kLanes) == 0 ? hn::InterleaveLower(kBytes, low, high)
                                                         : hn::InterleaveUpper(kBytes, low, high));
  }

 private:
  // Gives each byte of codes a 16-bit lane. Zipping stays within 128 bits, so in a 256-bit vector
  // the second and third quarters of the block trade places beforehand.
  alignas(32) static constexpr std::array<uint8_t, kGroup> kSpread = [] {
    constexpr std::array<uint8_t, 4> kQuarters = {0, kLanes == 8 ? 8 : 4, kLanes == 8 ? 4 : 8, 12};
    std::array<uint8_t, kGroup> spread{};
    for (size_t i = 0; i < spread.size(); ++i) {
      spread[i] = i % 2 == 0 ? static_cast<uint8_t>(kQuarters[i / 8] + i % 8 / 2) : 0x80;
    }
    return spread;
  }();

  Mxfp4Table table_ = mxfp4_bf16_table();
};

#endif

template <Encoding kEncoding>
HWY_INLINE Floats load_in_order(const uint8_t* from) {
  if constexpr (kEncoding == Encoding::kF32) {
    return hn::BitCast(kFloats, hn::LoadU(kBytes, from));
  } else {
    constexpr hn::Rebind<hwy::float16_t, decltype(kFloats)> kHalves;
    constexpr hn::Repartition<uint8_t, decltype(kHalves)> kHalfBytes;
    const Floats wide = hn::PromoteTo(kFloats, hn::BitCast(kHalves, hn::LoadU(kHalfBytes, from)));
    if constexpr (HWY_TARGET != HWY_SSE4) return wide;
    // Highway's emulation makes infinity and NaN finite.
    return hn::IfThenElse(hn::Abs(wide) < hn::Set(kFloats, 65536.0F), wide,
                          wide * hn::Set(kFloats, std::numeric_limits<float>::infinity()));
  }
}

HWY_INLINE Pair widen(Words bf16) {
  return {hn::BitCast(kFloats, hn::ShiftLeft<16>(bf16)),
          hn::BitCast(kFloats, bf16 & hn::Set(kWords, 0xFFFF0000))};
}

struct Row {
  const uint8_t* values = nullptr;
  const uint8_t* scales = nullptr;
};

// The weights from value `first` of the group on.
template <Encoding kEncoding>
HWY_INLINE Pair decode(const Row& row, int64_t group, int64_t first, const CodeBook& book) {
  const uint8_t* from =
      row.values + group * bytes_of(kEncoding, kGroup) + bytes_of(kEncoding, first);
  if constexpr (kEncoding == Encoding::kMxfp4) {
    const size_t scale = row.scales[group];
#if HWY_TARGET == HWY_AVX3
    constexpr hn::Rebind<uint8_t, decltype(kWords)> kCodes;
    const Words codes = hn::PromoteTo(kWords, hn::LoadU(kCodes, from));
    return {book.look_up(scale, codes), book.look_up(scale, hn::ShiftRight<4>(codes))};
#else
    return widen(book.look_up(scale, from - bytes_of(kEncoding, first), first));
#endif
  } else if constexpr (kEncoding == Encoding::kBF16) {
    return widen(hn::BitCast(kWords, hn::LoadU(kBytes, from)));
  } else {
    const Floats lower = load_in_order<kEncoding>(from);
    const Floats upper = load_in_order<kEncoding>(from + bytes_of(kEncoding, kLanes));
    return {hn::ConcatEven(kFloats, upper, lower), hn::ConcatOdd(kFloats, upper, lower)};
  }
}

using Rows = std::array<Row, kTileRows>;
template <int kInputs>
using Sums = std::array<std::array<Floats, kTileRows>, kInputs>;

template <Encoding kEncoding, int kInputs>
HWY_INLINE void add_group(const Rows& rows, int64_t group, const CodeBook& book, const float* in,
                          int64_t in_stride, Sums<kInputs>& sums) {
  HWY_UNROLL(4)
  for (int64_t lane = 0; lane < kGroup / 2; lane += kLanes) {
    std::array<Pair, kTileRows> weights;
    HWY_UNROLL(8)
    for (int r = 0; r < kTileRows; ++r) {
      weights[r] = decode<kEncoding>(rows[r], group, 2 * lane, book);
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kInputs; ++i) {
      const Floats even = hn::Load(kFloats, in + i * in_stride + lane);
      const Floats odd = hn::Load(kFloats, in + i * in_stride + kGroup / 2 + lane);
      HWY_UNROLL(8)
      for (int r = 0; r < kTileRows; ++r) {
        sums[i][r] = hn::MulAdd(weights[r].odd, odd, hn::MulAdd(weights[r].even, even, sums[i][r]));
      }
    }
  }
}

struct Panel {
  const SourceLines& weights;
  const CodeBook& book;
  int64_t begin;
  int64_t end;
  int64_t in_stride;
  int64_t out_stride;
};

template <Encoding kEncoding, int kInputs>
HWY_INLINE void multiply_tile(const Panel& panel, int64_t first_row, const float* in, float* out) {
  const SourceLines& weights = panel.weights;
  const int64_t groups = weights.length / kGroup;
  const int64_t rest = weights.length % kGroup;
  const int64_t present = std::min<int64_t>(kTileRows, panel.end - first_row);

  // A tile at the edge repeats the last row, and pads its last group with zeros.
  Rows rows;
  Rows last;
  std::array<std::array<uint8_t, bytes_of(kEncoding, kGroup)>, kTileRows> padded;
  HWY_UNROLL(8)
  for (int r = 0; r < kTileRows; ++r) {
    const int64_t line = first_row + std::min<int64_t>(r, present - 1);
    rows[r].values = reinterpret_cast<const uint8_t*>(weights.values.line(line));
    last[r].values = padded[r].data();
    if constexpr (kEncoding == Encoding::kMxfp4) {
      rows[r].scales = reinterpret_cast<const uint8_t*>(weights.scales.line(line));
    } else if (rest > 0) {
      padded[r].fill(0);
      std::memcpy(padded[r].data(), rows[r].values + bytes_of(kEncoding, groups * kGroup),
                  static_cast<size_t>(bytes_of(kEncoding, rest)));
    }
  }

  Sums<kInputs> sums;
  HWY_UNROLL(32)
  for (int k = 0; k < kInputs * kTileRows; ++k) {
    sums[k / kTileRows][k % kTileRows] = hn::Zero(kFloats);
  }
  for (int64_t group = 0; group < groups; ++group, in += kGroup) {
    add_group<kEncoding, kInputs>(rows, group, panel.book, in, panel.in_stride, sums);
  }
  if constexpr (kEncoding != Encoding::kMxfp4) {
    if (rest > 0) add_group<kEncoding, kInputs>(last, 0, panel.book, in, panel.in_stride, sums);
  }
  HWY_UNROLL(32)
  for (int k = 0; k < kInputs * kTileRows; ++k) {
    const int i = k / kTileRows;
    const int r = k % kTileRows;
    const float sum = hn::GetLane(hn::SumOfLanes(kFloats, sums[i][r]));
    if (r < present) out[i * panel.out_stride + first_row + r] = sum;
  }
}

// For up to kInputs inputs.
template <Encoding kEncoding, int kInputs>
HWY_NOINLINE void multiply_panel(const Panel& panel, int64_t inputs, const float* in, float* out) {
  if constexpr (kInputs > 1) {
    if (inputs < kInputs) return multiply_panel<kEncoding, kInputs - 1>(panel, inputs, in, out);
  }
  for (int64_t row = panel.begin; row < panel.end; row += kTileRows) {
    multiply_tile<kEncoding, kInputs>(panel, row, in, out);
  }
}

auto panel_kernel(Encoding encoding) {
  if (encoding == Encoding::kBF16) return &multiply_panel<Encoding::kBF16, kTileInputs>;
  if (encoding == Encoding::kF16) return &multiply_panel<Encoding::kF16, kTileInputs>;
  if (encoding == Encoding::kF32) return &multiply_panel<Encoding::kF32, kTileInputs>;
  return &multiply_panel<Encoding::kMxfp4, kTileInputs>;
}

void multiply_lines(const SourceLines& weights, const Operand& in, float* out, int64_t out_stride) {
  const CodeBook& book = made_once([]() HWY_ATTR { return CodeBook(); });
  const auto kernel = panel_kernel(weights.encoding);
  const int64_t row_bytes = std::max<int64_t>(bytes_of(weights.encoding, weights.length), 1);
  const int64_t panel_rows = round_up(ceil_div(kPanelBytes, row_bytes), kTileRows);
  for (int64_t row = 0; row < weights.count; row += panel_rows) {
    const int64_t end = std::min(row + panel_rows, weights.count);
    const Panel panel{weights, book, row, end, in.stride(), out_stride};
    // Tiles of about one size, since a narrow one spends most of its time decoding.
    for (int64_t first = 0; first < in.count();) {
      const int64_t left = in.count() - first;
      const int64_t inputs = ceil_div(left, ceil_div(left, kTileInputs));
      kernel(panel, inputs, in.line(first), out + first * out_stride);
      first += inputs;
    }
  }
}

// Blends kVectors vectors at a time, from value `first` on. Returns where it stopped.
template <int kVectors>
int64_t blend_from(const FloatLines& lines, int64_t first, const float* shares, float* out) {
  for (; first + kVectors * kLanes <= lines.length; first += kVectors * kLanes) {
    std::array<Floats, kVectors> sums;
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) sums[v] = hn::Zero(kFloats);
    for (int64_t r = 0; r < lines.count; ++r) {
      const float* line = lines.first + r * lines.stride + first;
      const Floats share = hn::Set(kFloats, shares[r]);
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = hn::MulAdd(share, hn::LoadU(kFloats, line + v * kLanes), sums[v]);
      }
    }
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[v], kFloats, out + first + v * kLanes);
  }
  return first;
}

void blend_lines(const FloatLines& lines, const float* shares, float* out) {
  const int64_t done = blend_from<1>(lines, blend_from<4>(lines, 0, shares, out), shares, out);
  if (done == lines.length) return;
  scalar::blend({lines.first + done, lines.stride, lines.count, lines.length - done}, shares,
                out + done);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(multiply_lines);
HWY_EXPORT(blend_lines);

void multiply(const SourceLines& weights, const Operand& in, float* out, int64_t out_stride) {
  scalar::check_arguments(weights, DType::kF32);
  if (weights.length != in.length()) {
    fail("a matrix of {} columns cannot be applied to {} values", weights.length, in.length());
  }
  HWY_DYNAMIC_DISPATCH(multiply_lines)(weights, in, out, out_stride);
}

void blend(const FloatLines& lines, const float* shares, float* out) {
  HWY_DYNAMIC_DISPATCH(blend_lines)(lines, shares, out);
}

}  // namespace reloom
#endif
