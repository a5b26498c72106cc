#include <array>
#include <cstring>

#include "kernels/float_bits.h"
#include "kernels/kernels.h"
#include "kernels/mxfp4_table.h"
#include "kernels/scalar.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convert.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

#if RELOOM_SCALAR_TARGET

bool convert(const SourceLines& in, DType to, const Lines<std::byte>& out) {
  return scalar::convert_lines(in, to, out);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint8_t;

// The casts follow scalar.cpp step by step. A lane holds the bits of one value.
constexpr hn::ScalableTag<int32_t> kWords;
constexpr hn::Rebind<uint16_t, decltype(kWords)> kHalves;
constexpr int64_t kWordLanes = hn::MaxLanes(kWords);
using Words = hn::Vec<decltype(kWords)>;

template <DType kType>
constexpr int64_t kSize = kType == DType::kF32 ? 4 : 2;

// Memory is accessed as bytes, since it may have any alignment.
template <typename D>
HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
  const hn::Repartition<uint8_t, D> bytes;
  return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
}

template <typename V>
HWY_INLINE void store(V vector, std::byte* to) {
  const hn::Repartition<uint8_t, hn::DFromV<V> > bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, reinterpret_cast<uint8_t*>(to));
}

HWY_INLINE Words all(int32_t value) { return hn::Set(kWords, value); }

HWY_INLINE Words widen_f16(Words half) {
  const Words magnitude = half & all(kHalfMagnitude);
  const Words moved = hn::ShiftLeft<kF16Dropped>(magnitude);
  const Words units = hn::BitCast(kWords, hn::ConvertTo(hn::ScalableTag<float>(), magnitude));
  const Words subnormal =
      hn::IfThenZeroElse(magnitude == all(0), units - all(kF16UnitExponent << kF32Fraction));
  const Words finite =
      hn::IfThenElse(magnitude < all(kF16LeadingOne), subnormal, moved + all(kF16Rebias));
  return hn::ShiftLeft<16>(half & all(kHalfSign)) |
         hn::IfThenElse(magnitude < all(kF16Infinity), finite, moved | all(kF32Infinity));
}

template <DType kFrom>
HWY_INLINE Words widen(const std::byte* from) {
  if constexpr (kFrom == DType::kF32) {
    return load(kWords, from);
  } else {
    const Words half = hn::PromoteTo(kWords, load(kHalves, from));
    return kFrom == DType::kF16 ? widen_f16(half) : hn::ShiftLeft<kBF16Dropped>(half);
  }
}

HWY_INLINE Words narrow_to_bf16(Words magnitude) {
  const Words kept = hn::ShiftRight<kBF16Dropped>(magnitude);
  const Words bias = all((1 << (kBF16Dropped - 1)) - 1) + (kept & all(1));
  return hn::IfThenElse(magnitude > all(kF32Infinity), kept | all(kBF16QuietNan),
                        hn::ShiftRight<kBF16Dropped>(hn::Min(magnitude, all(kF32Infinity)) + bias));
}

HWY_INLINE Words narrow_to_f16(Words magnitude) {
  const Words unit_shift = all(kF16UnitShift) - hn::ShiftRight<kF32Fraction>(magnitude);
  const Words significand = all(kF32LeadingOne) | (magnitude & all(kF32LeadingOne - 1));
  const Words value =
      hn::IfThenElse(unit_shift > all(kF16Dropped), significand, magnitude - all(kF16Rebias));
  const Words shift = hn::Min(hn::Max(unit_shift, all(kF16Dropped)), all(kF16ZeroShift));
  const Words bias = (all(1) << (shift - all(1))) - all(1) + ((value >> shift) & all(1));
  const Words payload = hn::ShiftRight<kF16Dropped>(magnitude) & all(kHalfMagnitude);
  return hn::IfThenElse(magnitude > all(kF32Infinity), payload | all(kF16QuietNan),
                        hn::Min((value + bias) >> shift, all(kF16Infinity)));
}

// Casts one vector of values. A lane of the result is non-zero if its value overflowed.
template <DType kFrom, DType kTo>
HWY_INLINE Words cast_vector(const std::byte* from, std::byte* to) {
  const Words bits = widen<kFrom>(from);
  if constexpr (kTo == DType::kF32) {
    store(bits, to);
    return all(0);
  } else {
    constexpr bool kToF16 = kTo == DType::kF16;
    const Words magnitude = bits & all(kF32Magnitude);
    const Words narrow = kToF16 ? narrow_to_f16(magnitude) : narrow_to_bf16(magnitude);
    store(hn::DemoteTo(kHalves, (hn::ShiftRight<16>(bits) & all(kHalfSign)) | narrow), to);
    return hn::IfThenElseZero(narrow == all(kToF16 ? kF16Infinity : kBF16Infinity),
                              magnitude ^ all(kF32Infinity));
  }
}

// Rounds f32 to bf16 in half the steps, but rightly only where the result is finite. Returns
// whether every one was.
HWY_INLINE bool narrow_finite(const std::byte* from, int64_t count, std::byte* to) {
  constexpr int32_t kHalfStep = 1 << (kBF16Dropped - 1);
  constexpr hn::Rebind<std::int16_t, decltype(kWords)> kSignedHalves;
  Words largest = all(0);
  for (int64_t i = 0; i < count; i += kWordLanes) {
    const Words bits = load(kWords, from + i * 4);
    largest = hn::Max(largest, bits & all(kF32Magnitude));
    const Words bias = all(kHalfStep - 1) + (hn::ShiftRight<kBF16Dropped>(bits) & all(1));
    store(hn::DemoteTo(kSignedHalves, hn::ShiftRight<kBF16Dropped>(bits + bias)), to + i * 2);
  }
  return hn::AllTrue(kWords, largest < all(kF32Infinity - kHalfStep));
}

template <DType kFrom, DType kTo>
bool cast_lines(const SourceLines& in, const Lines<std::byte>& out) {
  const int64_t whole = in.length - in.length % kWordLanes;
  Words overflow = all(0);
  bool fits = true;
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    std::byte* to = out.line(line);
    if constexpr (kFrom == kTo) {
      std::memcpy(to, from, static_cast<size_t>(in.length * kSize<kTo>));
    } else {
      const bool done =
          kFrom == DType::kF32 && kTo == DType::kBF16 && narrow_finite(from, whole, to);
      for (int64_t i = done ? whole : 0; i < whole; i += kWordLanes) {
        overflow = overflow | cast_vector<kFrom, kTo>(from + i * kSize<kFrom>, to + i * kSize<kTo>);
      }
      if (whole < in.length) {
        fits &= scalar::convert_values(in, line, whole, in.length, kTo, to + whole * kSize<kTo>);
      }
    }
  }
  return fits && hn::AllTrue(kWords, overflow == all(0));
}

// Looks up the low and the high bytes of a block's values, and zips them.
HWY_INLINE void decode_block(const std::byte* codes, const Mxfp4Values& values, std::byte* to) {
  constexpr hn::CappedTag<uint8_t, kMxfp4Block> kBytes;
  constexpr hn::Repartition<uint16_t, decltype(kBytes)> kPairs;
  constexpr size_t kLanes = hn::MaxLanes(kBytes);
  // Gives each byte of codes a 16-bit lane. Zipping stays within 128 bits, so in a 256-bit vector
  // the second and third quarters of the block trade places beforehand.
  constexpr uint8_t kZero = 0x80;
  constexpr uint8_t kSecond = kLanes == 32 ? 8 : 4;
  constexpr uint8_t kThird = kLanes == 32 ? 4 : 8;
  alignas(32) static constexpr std::array<uint8_t, kMxfp4Block> kSpread = [] {
    constexpr std::array<uint8_t, 4> kQuarters = {0, kSecond, kThird, 12};
    std::array<uint8_t, kMxfp4Block> spread{};
    for (size_t i = 0; i < spread.size(); ++i) {
      spread[i] = i % 2 == 0 ? static_cast<uint8_t>(kQuarters[i / 8] + i % 8 / 2) : kZero;
    }
    return spread;
  }();

  const auto packed = hn::LoadDup128(kBytes, reinterpret_cast<const uint8_t*>(codes));
  HWY_UNROLL(2)
  for (size_t first = 0; first < kMxfp4Block; first += kLanes) {
    const auto pairs =
        hn::BitCast(kPairs, hn::TableLookupBytesOr0(packed, hn::Load(kBytes, &kSpread[first])));
    const auto code = hn::BitCast(kBytes, pairs | hn::ShiftLeft<4>(pairs)) & hn::Set(kBytes, 15);
    const auto low = hn::TableLookupBytes(hn::LoadDup128(kBytes, values.low.data()), code);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(kBytes, values.high.data()), code);
    store(hn::InterleaveLower(kBytes, low, high), to + 2 * first);
    store(hn::InterleaveUpper(kBytes, low, high), to + 2 * first + kLanes);
  }
}

template <DType kTo>
bool decode_lines(const SourceLines& in, const Lines<std::byte>& out) {
  const Mxfp4Table& table = kTo == DType::kF16 ? mxfp4_f16_table() : mxfp4_bf16_table();
  const int64_t blocks = in.length / kMxfp4Block;
  bool fits = true;
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* codes = in.values.line(line);
    const std::byte* scales = in.scales.line(line);
    std::byte* to = out.line(line);
    for (int64_t block = 0; block < blocks; ++block) {
      const auto scale = std::to_integer<size_t>(scales[block]);
      if constexpr (kTo == DType::kF32) {
        std::array<std::byte, kMxfp4Block * 2> halves;
        decode_block(codes, table[scale], halves.data());
        for (int64_t i = 0; i < kMxfp4Block; i += kWordLanes) {
          cast_vector<DType::kBF16, kTo>(halves.data() + i * 2, to + i * kSize<kTo>);
        }
      } else if (kTo == DType::kF16 && scale > kMxfp4LastF16Scale) {
        const int64_t first = block * kMxfp4Block;
        fits &= scalar::convert_values(in, line, first, first + kMxfp4Block, kTo, to);
      } else {
        decode_block(codes, table[scale], to);
      }
      codes += kMxfp4BlockBytes;
      to += kMxfp4Block * kSize<kTo>;
    }
  }
  return fits;
}

template <DType kTo>
bool convert_to(const SourceLines& in, const Lines<std::byte>& out) {
  if (in.encoding == Encoding::kBF16) return cast_lines<DType::kBF16, kTo>(in, out);
  if (in.encoding == Encoding::kF16) return cast_lines<DType::kF16, kTo>(in, out);
  if (in.encoding == Encoding::kF32) return cast_lines<DType::kF32, kTo>(in, out);
  return decode_lines<kTo>(in, out);
}

bool convert(const SourceLines& in, DType to, const Lines<std::byte>& out) {
  if (to == DType::kBF16) return convert_to<DType::kBF16>(in, out);
  if (to == DType::kF16) return convert_to<DType::kF16>(in, out);
  return convert_to<DType::kF32>(in, out);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(convert);
HWY_EXPORT(target_name);

bool convert_lines(const SourceLines& in, DType to, const Lines<std::byte>& out) {
  scalar::check_arguments(in, to);
  return in.length == 0 || HWY_DYNAMIC_DISPATCH(convert)(in, to, out);
}

std::string_view simd_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace reloom
#endif
