#include "kernels/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>
#include <vector>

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

bool to_fp8(const SourceLines& in, const Fp8Rule& rule, const Lines<std::byte>& codes,
            std::byte* scales, Loss* loss) {
  return scalar::encode_fp8(in, rule, codes, scales, loss);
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

// Each block's scale, or none if a value is unencodable. Like the encoding, it goes along whole
// lines, which the prefetcher follows.
template <int kSize>
std::vector<float> fp8_scales(const SourceLines& in, const Fp8Rule& rule) {
  using Bits = std::conditional_t<kSize == 4, int32_t, std::int16_t>;
  constexpr hn::ScalableTag<Bits> kBits;
  constexpr int64_t kStep = hn::MaxLanes(kBits);
  const auto magnitude = hn::Set(kBits, hwy::LimitsMax<Bits>());
  const auto load = [&](const std::byte* from)
                        HWY_ATTR { return hn::BitCast(kBits, load_words(from)) & magnitude; };
  const int64_t length = in.length;
  const int64_t width = rule.width;
  std::vector<float> scales(static_cast<size_t>((length + width - 1) / width));
  std::vector<Bits> tops(scales.size() * kStep);
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    Bits* lanes = tops.data();
    for (int64_t at = 0; at < length; lanes += kStep) {
      const int64_t end = std::min(at + width, length);
      auto top = hn::LoadU(kBits, lanes);
      for (; at + kStep <= end; at += kStep) top = hn::Max(top, load(from + at * kSize));
      if (HWY_UNLIKELY(at < end)) {
        std::array<std::byte, kStep * kSize> padded{};
        std::memcpy(padded.data(), from + at * kSize, static_cast<size_t>((end - at) * kSize));
        top = hn::Max(top, load(padded.data()));
        at = end;
      }
      hn::StoreU(top, kBits, lanes);
    }
  }
  for (size_t block = 0; block < scales.size(); ++block) {
    const Bits* lanes = &tops[block * kStep];
    const int32_t largest = *std::max_element(lanes, lanes + kStep) << (32 - 8 * kSize);
    if (largest >= scalar::kUnencodable) return {};
    scales[block] = scalar::fp8_scale(largest, rule.power_of_two);
  }
  return scales;
}

// Twice as many values as there are lanes. No scale lets a quotient round past the largest code.
template <int kSize, bool kMeasures>
HWY_INLINE void fp8_pairs(const std::byte* from, Floats scale, std::byte* to, Squares& squares) {
  constexpr hn::Repartition<std::int16_t, decltype(kWords)> kHalves;
  constexpr hn::Rebind<uint8_t, decltype(kHalves)> kPairCodes;
  // As round_to, but the steps are left in each sum's low half and the exponent in its high one,
  // so that one addition of halves makes both codes. The shifter's low half cancels the bias.
  constexpr int32_t kLowest = (127 - 6) << kF32Fraction;
  constexpr int32_t kShift = (kF32Fraction - 3) << kF32Fraction;
  constexpr int32_t kUnbias = 0x10000 - ((kLowest + kShift) >> 20);
  const std::array<Words, 2> pair = load_pairs<kSize>(from);
  std::array<hn::Vec<decltype(kHalves)>, 2> sums;
  HWY_UNROLL(2)
  for (int odd = 0; odd < 2; ++odd) {
    const Floats magnitude = as_floats(pair[odd] & all(kF32Magnitude));
    const Floats quotient = magnitude / scale;
    const Words exponent = hn::Max(hn::BitCast(kWords, quotient) & all(kF32Infinity), all(kLowest));
    const Floats shifter = as_floats(exponent + all(kShift + kUnbias));
    if constexpr (kMeasures) squares.add(magnitude, quotient + shifter - shifter, scale);
    sums[odd] = hn::BitCast(kHalves, quotient + shifter);
  }
  const auto steps = hn::OddEven(hn::ShiftLeftLanes<1>(kHalves, sums[1]), sums[0]);
  const auto exponents = hn::OddEven(sums[1], hn::ShiftRightLanes<1>(kHalves, sums[0]));
  const Words signs = kSize == 2 ? hn::ShiftRight<8>(load_words(from)) & all(0x800080)
                                 : (hn::ShiftRight<24>(pair[0]) & all(0x80)) |
                                       (hn::ShiftRight<8>(pair[1]) & all(0x800000));
  const auto both = (steps + hn::ShiftRight<4>(exponents)) | hn::BitCast(kHalves, signs);
  hn::StoreU(hn::DemoteTo(kPairCodes, both), kPairCodes, reinterpret_cast<uint8_t*>(to));
}

template <int kSize, bool kMeasures>
bool fp8_lines(const SourceLines& in, const Fp8Rule& rule, const Lines<std::byte>& codes,
               std::byte* scales, Loss* loss) {
  constexpr int64_t kStep = 2 * kLanes;
  const std::vector<float> factors = fp8_scales<kSize>(in, rule);
  if (factors.empty()) return false;
  std::memcpy(scales, factors.data(), factors.size() * sizeof(float));
  // The next row of blocks is fetched from memory while this one is computed.
  const int64_t ahead = in.count * in.values.stride;
  const int64_t length = in.length;
  const int64_t width = rule.width;
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    std::byte* to = codes.line(line);
    Squares squares{hn::Zero(kFloats), hn::Zero(kFloats)};
    const float* factor = factors.data();
    for (int64_t at = 0; at < length; ++factor) {
      const int64_t end = std::min(at + width, length);
      const Floats scale = hn::Set(kFloats, *factor);
      for (; at + kStep <= end; at += kStep) {
        __builtin_prefetch(from + ahead + at * kSize, 0, 1);
        fp8_pairs<kSize, kMeasures>(from + at * kSize, scale, to + at, squares);
      }
      if (HWY_UNLIKELY(at < end)) {
        std::array<std::byte, kStep * kSize> padded{};
        std::array<std::byte, kStep> last;
        std::memcpy(padded.data(), from + at * kSize, static_cast<size_t>((end - at) * kSize));
        fp8_pairs<kSize, kMeasures>(padded.data(), scale, last.data(), squares);
        std::memcpy(to + at, last.data(), static_cast<size_t>(end - at));
        at = end;
      }
    }
    if constexpr (kMeasures) squares.add_to(*loss);
  }
  return true;
}

bool to_fp8(const SourceLines& in, const Fp8Rule& rule, const Lines<std::byte>& codes,
            std::byte* scales, Loss* loss) {
  const bool wide = in.encoding == Encoding::kF32;
  if (loss == nullptr) {
    return (wide ? fp8_lines<4, false> : fp8_lines<2, false>)(in, rule, codes, scales, loss);
  }
  return (wide ? fp8_lines<4, true> : fp8_lines<2, true>)(in, rule, codes, scales, loss);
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
  for (int64_t at = 0, end = run.width; at < count; end += run.width, ++scale) {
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

bool encode_fp8(const SourceLines& in, const Fp8Rule& rule, const Lines<std::byte>& codes,
                std::byte* scales, Loss* loss) {
  require_encodable(in, 1);
  return HWY_DYNAMIC_DISPATCH(to_fp8)(in, rule, codes, scales, loss);
}

void decode_fp8(const Fp8Run& run, std::byte* out) { HWY_DYNAMIC_DISPATCH(from_fp8)(run, out); }

void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  HWY_DYNAMIC_DISPATCH(sum_survival)(base, tuned, quantized, sums);
}

}  // namespace reloom
#endif
