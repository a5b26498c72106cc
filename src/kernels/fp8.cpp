#include "kernels/fp8.h"

#include <algorithm>
#include <array>
#include <bit>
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

bool block_peaks(const SourceLines& in, std::int64_t width, float* peaks) {
  return scalar::find_block_peaks(in, width, peaks);
}

void to_fp8(const SourceLines& in, const Fp8Scales& scales, const Lines<std::byte>& codes,
            Loss* loss) {
  scalar::encode_fp8(in, scales, codes, loss);
}

float error_of_fp8(const SourceLines& line, float scale) { return scalar::fp8_error(line, scale); }

void from_fp8(std::span<const std::byte> codes, const Fp8Scales& scales, std::byte* out) {
  scalar::decode_fp8(codes, scales, out);
}

#else

// Like the encoding, it goes along whole lines, which the prefetcher follows.
template <int kSize>
bool peaks_of(const SourceLines& in, int64_t width, float* peaks) {
  using Bits = std::conditional_t<kSize == 4, int32_t, std::int16_t>;
  constexpr hn::ScalableTag<Bits> kBits;
  constexpr int64_t kStep = hn::MaxLanes(kBits);
  const auto magnitude = hn::Set(kBits, hwy::LimitsMax<Bits>());
  const auto load = [&](const std::byte* from)
                        HWY_ATTR { return hn::BitCast(kBits, load_words(from)) & magnitude; };
  const int64_t length = in.length;
  // A vector for each block, from one line to the next.
  std::vector<Bits> tops(in.count > 1 ? (length + width - 1) / width * kStep : 0);
  int32_t overall = 0;
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    const bool last = line + 1 == in.count;
    for (int64_t at = 0, block = 0; at < length; ++block) {
      const int64_t end = std::min(at + width, length);
      auto top = line > 0 ? hn::LoadU(kBits, &tops[block * kStep]) : hn::Zero(kBits);
      for (; at + kStep <= end; at += kStep) top = hn::Max(top, load(from + at * kSize));
      if (HWY_UNLIKELY(at < end)) {
        std::array<std::byte, kStep * kSize> padded{};
        std::memcpy(padded.data(), from + at * kSize, static_cast<size_t>((end - at) * kSize));
        top = hn::Max(top, load(padded.data()));
        at = end;
      }
      if (!last) {
        hn::StoreU(top, kBits, &tops[block * kStep]);
        continue;
      }
      Words words = hn::BitCast(kWords, top);
      if constexpr (kSize == 2) {
        words = hn::Max(hn::ShiftLeft<16>(words), hn::AndNot(all(0xFFFF), words));
      }
      const int32_t largest = hn::GetLane(hn::MaxOfLanes(kWords, words));
      overall = std::max(overall, largest);
      peaks[block] = std::bit_cast<float>(largest);
    }
  }
  return overall < scalar::kUnencodable;
}

bool block_peaks(const SourceLines& in, int64_t width, float* peaks) {
  return (in.encoding == Encoding::kF32 ? peaks_of<4> : peaks_of<2>)(in, width, peaks);
}

// Twice as many values as there are lanes.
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
    const Floats quotient = hn::Min(magnitude / scale, hn::Set(kFloats, scalar::kLargestFp8));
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
void fp8_lines(const SourceLines& in, const Fp8Scales& scales, const Lines<std::byte>& codes,
               Loss* loss) {
  constexpr int64_t kStep = 2 * kLanes;
  // The next row of blocks is fetched from memory while this one is computed.
  const int64_t ahead = in.count * in.values.stride;
  const int64_t length = in.length;
  const int64_t width = scales.width;
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    std::byte* to = codes.line(line);
    Squares squares{hn::Zero(kFloats), hn::Zero(kFloats)};
    const float* factor = scales.values;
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
}

void to_fp8(const SourceLines& in, const Fp8Scales& scales, const Lines<std::byte>& codes,
            Loss* loss) {
  const bool wide = in.encoding == Encoding::kF32;
  if (loss == nullptr) {
    return (wide ? fp8_lines<4, false> : fp8_lines<2, false>)(in, scales, codes, loss);
  }
  (wide ? fp8_lines<4, true> : fp8_lines<2, true>)(in, scales, codes, loss);
}

constexpr int64_t kErrorVectors = kFp8ErrorSums / 2 / kLanes;
using ErrorSums = std::array<std::array<Floats, kErrorVectors>, 2>;

template <int kSize>
HWY_INLINE void add_errors(const std::byte* from, Floats inverse, ErrorSums& sums) {
  constexpr int32_t kStep = kF32LeadingOne >> 3;
  HWY_UNROLL(4)
  for (int v = 0; v < kErrorVectors; ++v) {
    const std::array<Words, 2> pair = load_pairs<kSize>(from + v * 2 * kLanes * kSize);
    HWY_UNROLL(2)
    for (int odd = 0; odd < 2; ++odd) {
      const Floats quotient = as_floats(pair[odd]) * inverse;
      // Ties go up, which leaves the same error.
      const Words raised = hn::BitCast(kWords, quotient) + all(kStep / 2);
      const Floats error = quotient - as_floats(raised & all(-kStep));
      // Not fused, since some targets cannot fuse.
      sums[odd][v] = sums[odd][v] + error * error;
    }
  }
}

template <int kSize>
float error_in_line(const SourceLines& line, float scale) {
  const Floats inverse = hn::Set(kFloats, 1 / scale);
  const std::byte* from = line.values.line(0);
  ErrorSums sums;
  for (auto& half : sums) half.fill(hn::Zero(kFloats));
  int64_t at = 0;
  for (; at + kFp8ErrorSums <= line.length; at += kFp8ErrorSums) {
    add_errors<kSize>(from + at * kSize, inverse, sums);
  }
  if (at < line.length) {
    std::array<std::byte, kFp8ErrorSums * kSize> padded{};
    std::memcpy(padded.data(), from + at * kSize, static_cast<size_t>((line.length - at) * kSize));
    add_errors<kSize>(padded.data(), inverse, sums);
  }
  std::array<scalar::HalfSums, 2> lanes;
  for (int odd = 0; odd < 2; ++odd) {
    for (int v = 0; v < kErrorVectors; ++v)
      hn::StoreU(sums[odd][v], kFloats, &lanes[odd][v * kLanes]);
  }
  return scalar::add_sums(lanes);
}

float error_of_fp8(const SourceLines& line, float scale) {
  return (line.encoding == Encoding::kF32 ? error_in_line<4> : error_in_line<2>)(line, scale);
}

bool holds_nan(std::span<const std::byte> codes) {
  constexpr size_t kStep = hn::MaxLanes(kBytes);
  const auto* from = reinterpret_cast<const uint8_t*>(codes.data());
  const auto magnitude = hn::Set(kBytes, 127);
  auto top = hn::Zero(kBytes);
  size_t at = 0;
  for (; at + kStep <= codes.size(); at += kStep) {
    top = hn::Max(top, hn::LoadU(kBytes, from + at) & magnitude);
  }
  return !hn::AllFalse(kBytes, top == magnitude) ||
         std::any_of(from + at, from + codes.size(),
                     [](uint8_t code) { return code % 128 == 127; });
}

// With a zero put after its sign, a code is the f16 of its value / 256, subnormal ones too. Only
// NaN is not.
HWY_INLINE Floats widen_fp8(const std::byte* from) {
  constexpr hn::Rebind<std::int8_t, decltype(kWords)> kSigned;
  constexpr hn::Rebind<std::int16_t, decltype(kWords)> kHalves;
  constexpr hn::Rebind<hwy::float16_t, decltype(kWords)> kF16;
  const auto codes = hn::LoadU(kSigned, reinterpret_cast<const std::int8_t*>(from));
  const auto halves =
      hn::AndNot(hn::Set(kHalves, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(kHalves, codes)));
  return hn::PromoteTo(kFloats, hn::BitCast(kF16, halves)) * hn::Set(kFloats, 256);
}

void from_fp8(std::span<const std::byte> codes, const Fp8Scales& scales, std::byte* out) {
  if (HWY_UNLIKELY(holds_nan(codes))) return scalar::decode_fp8(codes, scales, out);
  const float* scale = scales.values;
  const int64_t width = scales.width;
  const int64_t count = std::ssize(codes);
  for (int64_t at = 0; at < count; ++scale) {
    const int64_t end = std::min(at + width, count);
    const Floats factor = hn::Set(kFloats, *scale);
    for (; at + kLanes <= end; at += kLanes) {
      hn::StoreU(hn::BitCast(kBytes, widen_fp8(&codes[at]) * factor), kBytes,
                 reinterpret_cast<uint8_t*>(out + at * 4));
    }
    if (at < end) scalar::decode_fp8(codes.subspan(at, end - at), {scale, width}, out + at * 4);
    at = end;
  }
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(block_peaks);
HWY_EXPORT(to_fp8);
HWY_EXPORT(error_of_fp8);
HWY_EXPORT(from_fp8);

bool find_block_peaks(const SourceLines& in, std::int64_t width, float* peaks) {
  require_encodable(in, 1);
  return HWY_DYNAMIC_DISPATCH(block_peaks)(in, width, peaks);
}

void encode_fp8(const SourceLines& in, const Fp8Scales& scales, const Lines<std::byte>& codes,
                Loss* loss) {
  require_encodable(in, 1);
  HWY_DYNAMIC_DISPATCH(to_fp8)(in, scales, codes, loss);
}

float fp8_error(const SourceLines& line, float scale) {
  require_encodable(line, 1);
  return HWY_DYNAMIC_DISPATCH(error_of_fp8)(line, scale);
}

void decode_fp8(std::span<const std::byte> codes, const Fp8Scales& scales, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(from_fp8)(codes, scales, out);
}

}  // namespace reloom
#endif
