#include "kernels/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "kernels/float_bits.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/quantize.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool to_mxfp4(const SourceLines& in, const Lines<std::byte>& codes, const Lines<std::byte>& scales,
              Loss& loss) {
  return scalar::encode_mxfp4(in, codes, scales, loss);
}

bool to_fp8(const SourceLines& in, const Lines<std::byte>& codes, bool power_of_two, float& scale,
            Loss& loss) {
  return scalar::encode_fp8(in, codes, power_of_two, scale, loss);
}

void from_fp8(const Fp8Run& run, std::byte* out) { scalar::decode_fp8(run, out); }

void sum_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  scalar::add_survival(base, tuned, quantized, sums);
}

#else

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

// The f32 bits of values of kSize bytes. Past `count`, lanes are zero.
template <int kSize>
HWY_INLINE Words load_values(const std::byte* from, int64_t count) {
  std::array<std::byte, kLanes * kSize> padded;
  if (HWY_UNLIKELY(count < kLanes)) {
    padded.fill(std::byte{0});
    std::memcpy(padded.data(), from, static_cast<size_t>(count * kSize));
    from = padded.data();
  }
  if constexpr (kSize == 4) return load_words(from);
  constexpr hn::Rebind<std::uint16_t, decltype(kWords)> kHalves;
  constexpr hn::Repartition<uint8_t, decltype(kHalves)> kHalfBytes;
  const auto halves = hn::LoadU(kHalfBytes, reinterpret_cast<const uint8_t*>(from));
  return hn::ShiftLeft<kBF16Dropped>(hn::PromoteTo(kWords, hn::BitCast(kHalves, halves)));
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

template <int kSize>
HWY_INLINE bool mxfp4_block(const std::byte* from, std::byte* codes, std::byte& scale,
                            Squares& squares) {
  constexpr int kVectors = kMxfp4BlockBytes / kLanes;
  std::array<std::array<Words, 2>, kVectors> pairs;
  Words top = all(0);
  for (int v = 0; v < kVectors; ++v) {
    pairs[v] = load_pairs<kSize>(from + v * 2 * kLanes * kSize);
    top = hn::Max(top, hn::Max(pairs[v][0] & all(kF32Magnitude), pairs[v][1] & all(kF32Magnitude)));
  }
  const int32_t largest = hn::GetLane(hn::MaxOfLanes(kWords, top));
  if (HWY_UNLIKELY(largest >= scalar::kUnencodable)) return false;
  const int32_t exponent = scalar::mxfp4_scale(largest);
  scale = static_cast<std::byte>(exponent);
  const Floats inverse = as_floats(all((254 - exponent) << kF32Fraction));
  // At scale 0 this is 0 and not 2^-127, which no square could show.
  const Floats factor = as_floats(all(exponent << kF32Fraction));
  for (int v = 0; v < kVectors; ++v) {
    std::array<Words, 2> nibbles;
    HWY_UNROLL(2)
    for (int odd = 0; odd < 2; ++odd) {
      const Floats magnitude = as_floats(pairs[v][odd] & all(kF32Magnitude));
      const Rounded rounded = round_to<1, 0>(magnitude * inverse);
      squares.add(magnitude, rounded.magnitude, factor);
      nibbles[odd] = rounded.code | (hn::ShiftRight<28>(pairs[v][odd]) & all(8));
    }
    store_codes(nibbles[0] | hn::ShiftLeft<4>(nibbles[1]), codes + v * kLanes);
  }
  return true;
}

template <int kSize>
bool mxfp4_lines(const SourceLines& in, const Lines<std::byte>& codes,
                 const Lines<std::byte>& scales, Loss& loss) {
  const int64_t blocks = in.length / kMxfp4Block;
  Squares squares{hn::Zero(kFloats), hn::Zero(kFloats)};
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    std::byte* to = codes.line(line);
    std::byte* scale = scales.line(line);
    for (int64_t block = 0; block < blocks; ++block) {
      if (!mxfp4_block<kSize>(from + block * kMxfp4Block * kSize, to + block * kMxfp4BlockBytes,
                              scale[block], squares)) {
        return false;
      }
    }
  }
  squares.add_to(loss);
  return true;
}

bool to_mxfp4(const SourceLines& in, const Lines<std::byte>& codes, const Lines<std::byte>& scales,
              Loss& loss) {
  return (in.encoding == Encoding::kF32 ? mxfp4_lines<4> : mxfp4_lines<2>)(in, codes, scales, loss);
}

template <int kSize>
bool fp8_block(const SourceLines& in, const Lines<std::byte>& codes, bool power_of_two,
               float& scale, Loss& loss) {
  const int64_t length = in.length;
  Words top = all(0);
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    for (int64_t at = 0; at < length; at += kLanes) {
      top = hn::Max(top, load_values<kSize>(from + at * kSize, length - at) & all(kF32Magnitude));
    }
  }
  const int32_t largest = hn::GetLane(hn::MaxOfLanes(kWords, top));
  if (largest >= scalar::kUnencodable) return false;
  scale = scalar::fp8_scale(largest, power_of_two);
  const Floats factor = hn::Set(kFloats, scale);
  Squares squares{hn::Zero(kFloats), hn::Zero(kFloats)};
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    std::byte* to = codes.line(line);
    for (int64_t at = 0; at < length; at += kLanes) {
      const Words bits = load_values<kSize>(from + at * kSize, length - at);
      const Floats magnitude = as_floats(bits & all(kF32Magnitude));
      const Rounded rounded =
          round_to<3, -6>(hn::Min(magnitude / factor, hn::Set(kFloats, scalar::kLargestFp8)));
      squares.add(magnitude, rounded.magnitude, factor);
      const Words code = rounded.code | (hn::ShiftRight<24>(bits) & all(128));
      if (HWY_LIKELY(length - at >= kLanes)) {
        store_codes(code, to + at);
      } else {
        std::array<std::byte, kLanes> last;
        store_codes(code, last.data());
        std::memcpy(to + at, last.data(), static_cast<size_t>(length - at));
      }
    }
  }
  squares.add_to(loss);
  return true;
}

bool to_fp8(const SourceLines& in, const Lines<std::byte>& codes, bool power_of_two, float& scale,
            Loss& loss) {
  return (in.encoding == Encoding::kF32 ? fp8_block<4> : fp8_block<2>)(in, codes, power_of_two,
                                                                       scale, loss);
}

HWY_INLINE Floats widen_fp8(const std::byte* from) {
  const Words bits =
      hn::PromoteTo(kWords, hn::LoadU(kCodes, reinterpret_cast<const uint8_t*>(from)));
  const Words code = bits & all(127);
  const Words normal = hn::ShiftLeft<20>(code) + all((127 - 7) << kF32Fraction);
  const Words subnormal =
      hn::BitCast(kWords, hn::ConvertTo(kFloats, code) * hn::Set(kFloats, 0x1p-9F));
  const Words finite = hn::IfThenElse(code < all(8), subnormal, normal);
  const Words magnitude =
      hn::IfThenElse(code == all(127), all(kBF16QuietNan << kBF16Dropped), finite);
  return as_floats(magnitude | hn::ShiftLeft<24>(bits & all(128)));
}

void from_fp8(const Fp8Run& run, std::byte* out) {
  const float* scale = run.scales;
  const std::byte* codes = run.codes.data();
  const int64_t count = std::ssize(run.codes);
  for (int64_t at = 0, end = run.width - run.skip; at < count; end += run.width, ++scale) {
    end = std::min(end, count);
    const Floats factor = hn::Set(kFloats, *scale);
    for (; at + kLanes <= end; at += kLanes) {
      hn::StoreU(hn::BitCast(kBytes, widen_fp8(codes + at) * factor), kBytes,
                 reinterpret_cast<uint8_t*>(out + at * 4));
    }
    if (at < end)
      scalar::decode_fp8({run.codes.subspan(at, end - at), scale, run.width}, out + at * 4);
    at = end;
  }
}

void sum_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  Floats updates = hn::Zero(kFloats);
  Floats left = hn::Zero(kFloats);
  int64_t at = 0;
  for (; at + kLanes <= std::ssize(base); at += kLanes) {
    const Floats start = hn::LoadU(kFloats, base.data() + at);
    const Floats update = hn::LoadU(kFloats, tuned + at) - start;
    updates = hn::MulAdd(update, update, updates);
    left = hn::MulAdd(update, hn::LoadU(kFloats, quantized + at) - start, left);
  }
  sums.update += sum_of(updates);
  sums.left += sum_of(left);
  scalar::add_survival(base.subspan(at), tuned + at, quantized + at, sums);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {
namespace {

void require_encodable(const SourceLines& in, std::int64_t block) {
  if ((in.encoding != Encoding::kBF16 && in.encoding != Encoding::kF32) || in.length % block != 0) {
    fail("cannot encode lines of {} {} values", in.length, name_of(in.encoding));
  }
}

}  // namespace

HWY_EXPORT(to_mxfp4);
HWY_EXPORT(to_fp8);
HWY_EXPORT(from_fp8);
HWY_EXPORT(sum_survival);

bool encode_mxfp4(const SourceLines& in, const Lines<std::byte>& codes,
                  const Lines<std::byte>& scales, Loss& loss) {
  require_encodable(in, kMxfp4Block);
  return HWY_DYNAMIC_DISPATCH(to_mxfp4)(in, codes, scales, loss);
}

bool encode_fp8(const SourceLines& in, const Lines<std::byte>& codes, bool power_of_two,
                float& scale, Loss& loss) {
  require_encodable(in, 1);
  return HWY_DYNAMIC_DISPATCH(to_fp8)(in, codes, power_of_two, scale, loss);
}

void decode_fp8(const Fp8Run& run, std::byte* out) { HWY_DYNAMIC_DISPATCH(from_fp8)(run, out); }

void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  HWY_DYNAMIC_DISPATCH(sum_survival)(base, tuned, quantized, sums);
}

}  // namespace reloom
#endif
