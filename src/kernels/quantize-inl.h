// What the encoders' SIMD code shares. Highway reads this again for each target.

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/float_bits.h"
#include "kernels/quantize.h"
#include "kernels/targets.h"

#if defined(RELOOM_QUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RELOOM_QUANTIZE_INL_H
#undef RELOOM_QUANTIZE_INL_H
#else
#define RELOOM_QUANTIZE_INL_H
#endif

#include <hwy/highway.h>

#if !RELOOM_SCALAR_TARGET
HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using std::int32_t;
using std::int64_t;
using std::uint8_t;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<int32_t> kWords;
constexpr hn::ScalableTag<uint8_t> kBytes;
constexpr hn::Rebind<uint8_t, decltype(kWords)> kCodes;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;

HWY_INLINE Words all(int32_t value) { return hn::Set(kWords, value); }
HWY_INLINE Floats as_floats(Words bits) { return hn::BitCast(kFloats, bits); }
HWY_INLINE float sum_of(Floats lanes) { return hn::GetLane(hn::SumOfLanes(kFloats, lanes)); }

// Memory is accessed as bytes, since it may have any alignment.
HWY_INLINE Words load_words(const std::byte* from) {
  return hn::BitCast(kWords, hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(from)));
}

HWY_INLINE void store_codes(Words codes, std::byte* to) {
  hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes, reinterpret_cast<uint8_t*>(to));
}

// The even and the odd ones of twice as many values as there are lanes.
template <int kSize>
HWY_INLINE std::array<Words, 2> load_pairs(const std::byte* from) {
  const Words first = load_words(from);
  if constexpr (kSize == 2) return {hn::ShiftLeft<16>(first), hn::AndNot(all(0xFFFF), first)};
  const Words second = load_words(from + kLanes * 4);
  return {hn::ConcatEven(kWords, second, first), hn::ConcatOdd(kWords, second, first)};
}

struct Rounded {
  Words code;
  Floats magnitude;
};

// To a float with kFraction bits of fraction and normal exponents from kLowest up. Adding a power
// of two whose last bit is one step of the result makes the hardware round to nearest even, and
// leaves the number of steps in the low bits.
template <int kFraction, int kLowest>
HWY_INLINE Rounded round_to(Floats magnitude) {
  const Words lowest = all((127 + kLowest) << kF32Fraction);
  const Words exponent = hn::Max(hn::BitCast(kWords, magnitude) & all(kF32Infinity), lowest);
  const Words shifter = exponent + all((kF32Fraction - kFraction) << kF32Fraction);
  const Floats sum = magnitude + as_floats(shifter);
  const Words steps = hn::BitCast(kWords, sum) - shifter;
  return {steps + hn::ShiftRight<kF32Fraction - kFraction>(exponent - lowest),
          sum - as_floats(shifter)};
}

struct Squares {
  Floats values;
  Floats errors;

  HWY_INLINE void add(Floats magnitude, Floats rounded, Floats scale) {
    const Floats error = hn::NegMulAdd(rounded, scale, magnitude);
    values = hn::MulAdd(magnitude, magnitude, values);
    errors = hn::MulAdd(error, error, errors);
  }
  HWY_INLINE void add_to(Loss& loss) const {
    loss.values += sum_of(values);
    loss.errors += sum_of(errors);
  }
};

}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
