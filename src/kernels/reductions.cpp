#include "kernels/reductions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "base/error.h"
#include "kernels/float_bits.h"
#include "kernels/scalar_reductions.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reductions.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

using std::uint64_t;

#if RELOOM_SCALAR_TARGET

ByParity<Contrast> contrast(const Values& first, const Values& second) {
  return scalar::contrast_values(first, second);
}

bool same(const Values& first, const Values& second) {
  return scalar::same_and_ordinary(first, second);
}

ByParity<Census> count(const Values& values) { return scalar::count_values(values); }

ByParity<uint64_t> hash(const Values& values, const Indices& indices) {
  return scalar::hash_values(values, indices);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::int32_t;
using std::int64_t;

constexpr hn::ScalableTag<int32_t> kWords;
constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint64_t> kLongs;
using Words = hn::Vec<decltype(kWords)>;
using Floats = hn::Vec<decltype(kFloats)>;
using Longs = hn::Vec<decltype(kLongs)>;

// The values of one turn of a loop: a vector of even ones, and one of odd ones.
constexpr int64_t kTurn = 2 * hn::MaxLanes(kWords);
// Lanes are added up after this many values, before f32 sums lose precision or counts overflow.
constexpr int64_t kBlock = 16384;

struct Turn {
  Words even;
  Words odd;
};

HWY_INLINE Words words(int32_t value) { return hn::Set(kWords, value); }

// As the bits of f32 values.
template <DType kType>
HWY_INLINE Turn load_turn(const Values& values, int64_t index) {
  constexpr hn::ScalableTag<std::uint8_t> kBytes;
  const auto* from =
      reinterpret_cast<const std::uint8_t*>(values.data) + index * (kType == DType::kF32 ? 4 : 2);
  const Words low = hn::BitCast(kWords, hn::LoadU(kBytes, from));
  if constexpr (kType == DType::kF32) {
    const Words high = hn::BitCast(kWords, hn::LoadU(kBytes, from + hn::MaxLanes(kBytes)));
    return {hn::ConcatEven(kWords, high, low), hn::ConcatOdd(kWords, high, low)};
  } else {
    return {hn::ShiftLeft<kBF16Dropped>(low), low & words(-(1 << kBF16Dropped))};
  }
}

template <typename V>
HWY_INLINE auto total(V vector) {
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<V>(), vector));
}

// The least of the first few values of a parity, since an outlier would make a poor pivot.
float choose_pivot(const Values& values, int64_t parity) {
  return std::min({values[parity], values[parity + 2], values[parity + 4], values[parity + 6]},
                  [](float a, float b) { return std::abs(a) < std::abs(b); });
}

// It assumes ordinary values, and finds out at the end whether they were.
struct ContrastLanes {
  Floats pivot_x, pivot_y, sum_x, sum_y, squares_x, squares_y, products, largest;
  Words differing;
};

HWY_INLINE ContrastLanes start_contrast(const Values& first, const Values& second, int64_t parity) {
  const Floats x = hn::Set(kFloats, choose_pivot(first, parity));
  const Floats y = hn::Set(kFloats, choose_pivot(second, parity));
  const Floats zero = hn::Zero(kFloats);
  return {x, y, zero, zero, zero, zero, zero, zero, words(0)};
}

HWY_INLINE void add_pairs(Words first, Words second, ContrastLanes& lanes) {
  const auto differs =
      hn::And(first != second, ((first | second) & words(kF32Magnitude)) != words(0));
  lanes.differing = hn::IfThenElse(differs, lanes.differing + words(1), lanes.differing);
  lanes.largest =
      hn::Max(lanes.largest, hn::Abs(hn::BitCast(kFloats, first) - hn::BitCast(kFloats, second)));
  const Floats x = hn::BitCast(kFloats, first) - lanes.pivot_x;
  const Floats y = hn::BitCast(kFloats, second) - lanes.pivot_y;
  lanes.sum_x = lanes.sum_x + x;
  lanes.sum_y = lanes.sum_y + y;
  lanes.squares_x = hn::MulAdd(x, x, lanes.squares_x);
  lanes.squares_y = hn::MulAdd(y, y, lanes.squares_y);
  lanes.products = hn::MulAdd(x, y, lanes.products);
}

// Empty if a value was not finite, or if squares left the range of f32.
HWY_INLINE std::optional<Contrast> finish_contrast(const ContrastLanes& lanes, int64_t pairs) {
  constexpr double kLeastSquares = 1e-30;
  const PivotedSums sums{static_cast<double>(pairs),
                         {hn::GetLane(lanes.pivot_x), hn::GetLane(lanes.pivot_y)},
                         {total(lanes.sum_x), total(lanes.sum_y)},
                         {total(lanes.squares_x), total(lanes.squares_y)},
                         total(lanes.products)};
  const double largest = hn::GetLane(hn::MaxOfLanes(kFloats, lanes.largest));
  if (!std::isfinite(sums.squares[0] + sums.squares[1] + sums.products + largest)) return {};
  for (size_t side = 0; side < 2; ++side) {
    const bool constant = sums.squares[side] == 0 && sums.sum[side] == 0;
    if (!constant && sums.squares[side] < kLeastSquares) return {};
  }
  return Contrast{total(lanes.differing), largest, {}, sums.moments()};
}

template <DType kType>
ByParity<Contrast> contrast_block(const Values& first, const Values& second) {
  ContrastLanes even = start_contrast(first, second, 0);
  ContrastLanes odd = start_contrast(first, second, 1);
  // A pass for each parity: with 16 registers, both sets of sums do not fit.
  for (int64_t i = 0; i < first.count; i += kTurn) {
    add_pairs(load_turn<kType>(first, i).even, load_turn<kType>(second, i).even, even);
  }
  for (int64_t i = 0; i < first.count; i += kTurn) {
    add_pairs(load_turn<kType>(first, i).odd, load_turn<kType>(second, i).odd, odd);
  }
  const std::optional<Contrast> evens = finish_contrast(even, first.count / 2);
  const std::optional<Contrast> odds = finish_contrast(odd, first.count / 2);
  if (evens && odds) return {*evens, *odds};
  return scalar::contrast_values(first, second);
}

ByParity<Contrast> contrast(const Values& first, const Values& second) {
  const auto block =
      first.dtype == DType::kF32 ? contrast_block<DType::kF32> : contrast_block<DType::kBF16>;
  const int64_t whole = first.count - first.count % kTurn;
  ByParity<Contrast> found = scalar::contrast_values(first.from(whole), second.from(whole));
  for (int64_t begin = 0; begin < whole; begin += kBlock) {
    const int64_t size = std::min(kBlock, whole - begin);
    const auto [even, odd] = block(first.part(begin, size), second.part(begin, size));
    found[0] += even;
    found[1] += odd;
  }
  return found;
}

constexpr int32_t kHugeBits = std::bit_cast<int32_t>(kHuge);

// In lanes of 16 bits, since the upper half of an f32 tells whether it is huge.
bool same(const Values& first, const Values& second) {
  constexpr hn::ScalableTag<std::uint8_t> kBytes;
  constexpr hn::ScalableTag<std::int16_t> kHalves;
  constexpr int64_t kVector = hn::MaxLanes(kBytes);
  constexpr int64_t kStep = 32 * kVector;
  const auto magnitudes =
      hn::BitCast(kHalves, words(first.dtype == DType::kF32 ? 0x7FFF0000 : 0x7FFF7FFF));
  const auto limit = hn::Set(kHalves, static_cast<std::int16_t>(kHugeBits >> kBF16Dropped));
  const auto* a = reinterpret_cast<const std::uint8_t*>(first.data);
  const auto* b = reinterpret_cast<const std::uint8_t*>(second.data);
  const int64_t size = size_of(first.dtype);
  const int64_t whole = first.count * size / kVector * kVector;
  for (int64_t begin = 0; begin < whole; begin += kStep) {
    auto apart = hn::Zero(kHalves);
    auto largest = apart;
    const int64_t end = std::min(begin + kStep, whole);
    HWY_UNROLL(4)
    for (int64_t i = begin; i < end; i += kVector) {
      const auto x = hn::BitCast(kHalves, hn::LoadU(kBytes, a + i));
      apart = apart | (x ^ hn::BitCast(kHalves, hn::LoadU(kBytes, b + i)));
      largest = hn::Max(largest, x & magnitudes);
    }
    if (!hn::AllTrue(kHalves, hn::And(apart == hn::Zero(kHalves), largest < limit))) return false;
  }
  return scalar::same_and_ordinary(first.from(whole / size), second.from(whole / size));
}

struct CensusLanes {
  Words non_finite;
  Words non_zero;
  Words beyond;  // Huge, or not finite.
};

HWY_INLINE Census finish_census(const CensusLanes& lanes) {
  return {total(lanes.non_finite), total(lanes.non_zero), total(lanes.beyond - lanes.non_finite)};
}

HWY_INLINE void add_values(Words bits, CensusLanes& lanes) {
  const Words magnitude = bits & words(kF32Magnitude);
  // A true mask is -1.
  lanes.non_finite =
      lanes.non_finite - hn::VecFromMask(kWords, magnitude > words(kF32Infinity - 1));
  lanes.non_zero = lanes.non_zero + hn::Min(magnitude, words(1));
  lanes.beyond = lanes.beyond - hn::VecFromMask(kWords, magnitude > words(kHugeBits - 1));
}

template <DType kType>
ByParity<Census> count_as(const Values& values) {
  const int64_t whole = values.count - values.count % kTurn;
  ByParity<Census> found = scalar::count_values(values.from(whole));
  for (int64_t begin = 0; begin < whole; begin += kBlock) {
    CensusLanes even{words(0), words(0), words(0)};
    CensusLanes odd = even;
    for (int64_t i = begin; i < std::min(begin + kBlock, whole); i += kTurn) {
      const Turn turn = load_turn<kType>(values, i);
      add_values(turn.even, even);
      add_values(turn.odd, odd);
    }
    found[0] += finish_census(even);
    found[1] += finish_census(odd);
  }
  return found;
}

ByParity<Census> count(const Values& values) {
  return values.dtype == DType::kF32 ? count_as<DType::kF32>(values)
                                     : count_as<DType::kBF16>(values);
}

// Wrapping. Highway 1.0.3 has no 64-bit product.
HWY_INLINE Longs multiply(Longs x, uint64_t factor) {
#if HWY_TARGET == HWY_AVX3
  return Longs{_mm512_mullo_epi64(x.raw, hn::Set(kLongs, factor).raw)};
#else
  constexpr hn::ScalableTag<std::uint32_t> kHalves;
  const auto low = hn::BitCast(kHalves, x);
  const auto high = hn::BitCast(kHalves, hn::ShiftRight<32>(x));
  const auto factor_low = hn::Set(kHalves, static_cast<std::uint32_t>(factor));
  const auto factor_high = hn::Set(kHalves, static_cast<std::uint32_t>(factor >> 32));
  return hn::MulEven(low, factor_low) +
         hn::ShiftLeft<32>(hn::MulEven(low, factor_high) + hn::MulEven(high, factor_low));
#endif
}

// `key` is (index + 1) * kIndexStep, which a loop keeps up by adding.
HWY_INLINE Longs hash_lanes(Longs key, Longs bits) {
  Longs x = multiply(key ^ hn::ShiftRight<kIndexShift>(key), kIndexFactor) ^ bits;
  x = multiply(x ^ hn::ShiftRight<kMixShifts[0]>(x), kMixFactors[0]);
  x = multiply(x ^ hn::ShiftRight<kMixShifts[1]>(x), kMixFactors[1]);
  return x ^ hn::ShiftRight<kMixShifts[2]>(x);
}

// Each 64-bit lane holds two values, whose keys are `key` and `key + step`.
HWY_INLINE Longs hash_words(Words bits, Longs key, Longs step) {
  const Words magnitude = bits & words(kF32Magnitude);
  const Longs both =
      hn::BitCast(kLongs, hn::IfThenElse(magnitude > words(kF32Infinity), words(kCanonicalNan),
                                         hn::IfThenZeroElse(magnitude == words(0), bits)));
  return hash_lanes(key, both & hn::Set(kLongs, 0xFFFFFFFF)) +
         hash_lanes(key + step, hn::ShiftRight<32>(both));
}

template <DType kType>
ByParity<uint64_t> hash_as(const Values& values, const Indices& indices) {
  const uint64_t key_step = indices.step * kIndexStep;
  const Longs step = hn::Set(kLongs, key_step);
  const Longs to_odd = hn::Set(kLongs, (indices.first[1] - indices.first[0]) * kIndexStep);
  Longs key = hn::Set(kLongs, (indices.first[0] + 1) * kIndexStep) +
              multiply(hn::Iota(kLongs, 0), 2 * key_step);
  Longs even = hn::Zero(kLongs);
  Longs odd = even;
  const int64_t whole = values.count - values.count % kTurn;
  for (int64_t i = 0; i < whole; i += kTurn) {
    const Turn turn = load_turn<kType>(values, i);
    even = even + hash_words(turn.even, key, step);
    odd = odd + hash_words(turn.odd, key + to_odd, step);
    key = key + hn::Set(kLongs, uint64_t{kTurn / 2} * key_step);
  }
  Indices rest = indices;
  for (uint64_t& first : rest.first) first += static_cast<uint64_t>(whole / 2) * indices.step;
  const ByParity<uint64_t> sums = scalar::hash_values(values.from(whole), rest);
  return {sums[0] + total(even), sums[1] + total(odd)};
}

ByParity<uint64_t> hash(const Values& values, const Indices& indices) {
  return values.dtype == DType::kF32 ? hash_as<DType::kF32>(values, indices)
                                     : hash_as<DType::kBF16>(values, indices);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {
namespace {

void check_dtype(const Values& values) {
  if (values.dtype != DType::kBF16 && values.dtype != DType::kF32) {
    fail("cannot sum up {} values without widening them", name_of(values.dtype));
  }
}

}  // namespace

HWY_EXPORT(contrast);
HWY_EXPORT(same);
HWY_EXPORT(count);
HWY_EXPORT(hash);

ByParity<Contrast> contrast_values(const Values& first, const Values& second) {
  check_dtype(first);
  return HWY_DYNAMIC_DISPATCH(contrast)(first, second);
}

bool same_and_ordinary(const Values& first, const Values& second) {
  check_dtype(first);
  return HWY_DYNAMIC_DISPATCH(same)(first, second);
}

ByParity<Census> count_values(const Values& values) {
  check_dtype(values);
  return HWY_DYNAMIC_DISPATCH(count)(values);
}

ByParity<std::uint64_t> hash_values(const Values& values, const Indices& indices) {
  if (!is_weight_dtype(values.dtype)) return scalar::hash_values(values, indices);
  check_dtype(values);
  return HWY_DYNAMIC_DISPATCH(hash)(values, indices);
}

}  // namespace reloom
#endif
