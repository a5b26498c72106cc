#include "kernels/fp8.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>
#include <vector>

#include "kernels/float_bits.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fp8.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

#include "kernels/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool to_fp8(const SourceLines& in, const Fp8Rule& rule, const Lines<std::byte>& codes,
            std::byte* scales, Loss* loss) {
  return scalar::encode_fp8(in, rule, codes, scales, loss);
}

void from_fp8(const Fp8Run& run, std::byte* out) { scalar::decode_fp8(run, out); }

#else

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

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(to_fp8);
HWY_EXPORT(from_fp8);

bool encode_fp8(const SourceLines& in, const Fp8Rule& rule, const Lines<std::byte>& codes,
                std::byte* scales, Loss* loss) {
  require_encodable(in, 1);
  return HWY_DYNAMIC_DISPATCH(to_fp8)(in, rule, codes, scales, loss);
}

void decode_fp8(const Fp8Run& run, std::byte* out) { HWY_DYNAMIC_DISPATCH(from_fp8)(run, out); }

}  // namespace reloom
#endif
