#include "kernels/fp4.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/float_bits.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fp4.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

#include "kernels/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool to_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice, const Fp4Planes& out,
            Loss* loss) {
  return scalar::encode_fp4(in, scales, choice, out, loss);
}

void from_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                std::byte* out) {
  scalar::decode_nvfp4(codes, bytes, scales, out);
}

#else

// The encoder gives each lane a block of its own, so that no step reaches across lanes.
template <size_t kBlock>
using Blocks = std::array<Words, kBlock>;

constexpr hn::Repartition<std::int16_t, decltype(kWords)> kShorts;
using Shorts = hn::Vec<decltype(kShorts)>;

HWY_INLINE Floats each(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Words bits_of(Floats values) { return hn::BitCast(kWords, values); }

// Adding it to a smaller magnitude leaves the nearest integer in the low bits.
constexpr float kIntegral = 0x1p23F;

// The low halves of both, in turn.
HWY_INLINE Shorts low_halves(Words even, Words odd) {
  return hn::OddEven(hn::BitCast(kShorts, hn::ShiftLeft<16>(odd)), hn::BitCast(kShorts, even));
}

// A vector whose parts of 16 bytes lie `stride` apart.
template <typename D>
HWY_INLINE hn::Vec<D> load_parts(D d, const std::byte* from, int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == 16) {
    return hn::LoadU(d, reinterpret_cast<const uint8_t*>(from));
  } else {
    const hn::Half<D> half;
    const std::byte* upper = from + hn::MaxLanes(half) / 16 * stride;
    return hn::Combine(d, load_parts(half, upper, stride), load_parts(half, from, stride));
  }
}

// Four consecutive words of each block.
HWY_INLINE std::array<Words, 4> load_across(const std::byte* from, int64_t block_bytes) {
  const auto row = [&](int64_t block) HWY_ATTR {
    return hn::BitCast(kWords, load_parts(kBytes, from + block * block_bytes, 4 * block_bytes));
  };
  const auto zip = [](Words a, Words b) HWY_ATTR {
    return std::array{hn::InterleaveLower(kWords, a, b), hn::InterleaveUpper(kWords, a, b)};
  };
  const auto evens = zip(row(0), row(2));
  const auto odds = zip(row(1), row(3));
  const auto first = zip(evens[0], odds[0]);
  const auto second = zip(evens[1], odds[1]);
  return {first[0], first[1], second[0], second[1]};
}

// Returns the bits of each block's largest magnitude.
template <size_t kBlock>
HWY_INLINE Words load_blocks(const std::byte* from, bool wide, Blocks<kBlock>& values) {
  if (wide) {
    Words top = all(0);
    for (size_t at = 0; at < kBlock; at += 4) {
      const std::array<Words, 4> words = load_across(from + at * 4, kBlock * 4);
      HWY_UNROLL(4)
      for (size_t i = 0; i < 4; ++i) {
        values[at + i] = words[i];
        top = hn::Max(top, words[i] & all(kF32Magnitude));
      }
    }
    return top;
  }
  Shorts tops = hn::Zero(kShorts);
  for (size_t at = 0; at < kBlock; at += 8) {
    const std::array<Words, 4> words = load_across(from + at * 2, kBlock * 2);
    HWY_UNROLL(4)
    for (size_t i = 0; i < 4; ++i) {
      values[at + 2 * i] = hn::ShiftLeft<16>(words[i]);
      values[at + 2 * i + 1] = hn::AndNot(all(0xFFFF), words[i]);
      tops = hn::Max(tops, hn::BitCast(kShorts, words[i]) & hn::Set(kShorts, kHalfMagnitude));
    }
  }
  const Words pair = hn::BitCast(kWords, tops);
  return hn::Max(hn::ShiftLeft<16>(pair), hn::AndNot(all(0xFFFF), pair));
}

// For E4M3 bytes without a sign that are not NaN.
HWY_INLINE Floats nvfp4_factors(Words bytes, const Fp4Scales& scales) {
  const Words normal = hn::ShiftLeft<20>(bytes) + all((127 - 7) << kF32Fraction);
  const Words subnormal = bits_of(hn::ConvertTo(kFloats, bytes) * each(0x1p-9F));
  const Floats scale = as_floats(hn::IfThenElse(bytes < all(8), subnormal, normal));
  return scales.kind == Fp4Scales::Kind::kDivided ? scale / each(scales.global)
                                                  : scale * each(scales.global);
}

// Of bytes within the range that is chosen from.
template <size_t kBlock>
HWY_INLINE Floats chosen_factors(Words bytes, const Fp4Scales& scales) {
  if constexpr (kBlock == kNvfp4Block) return nvfp4_factors(bytes, scales);
  return as_floats(hn::Max(hn::ShiftLeft<kF32Fraction>(bytes), all(kF32LeadingOne / 2)));
}

// Of any bytes.
template <size_t kBlock>
HWY_INLINE Floats factors_of(Words bytes, const Fp4Scales& scales) {
  if constexpr (kBlock == kMxfp4Block) return chosen_factors<kBlock>(bytes, scales);
  const Words code = bytes & all(127);
  const Words magnitude = hn::IfThenElse(code == all(127), all(kBF16QuietNan << kBF16Dropped),
                                         bits_of(nvfp4_factors(code, scales)));
  return as_floats(magnitude ^ hn::ShiftLeft<24>(bytes & all(128)));
}

template <size_t kBlock>
HWY_INLINE Words within_range(Words bytes) {
  return kBlock == kNvfp4Block ? hn::Min(hn::Max(bytes, all(1)), all(126)) : hn::Max(bytes, all(0));
}

// The smaller of a magnitude, which may be NaN, and a limit. Floats' Min differs by target there.
HWY_INLINE Floats at_most(Floats value, float limit) {
  return as_floats(hn::Min(bits_of(value) & all(kF32Magnitude), bits_of(each(limit))));
}

template <size_t kBlock>
HWY_INLINE Words nearest_bytes(Words top, const Fp4Scales& scales) {
  if constexpr (kBlock == kMxfp4Block) {
    // A significand of 1.75 or more carries into the exponent.
    return within_range<kBlock>(hn::ShiftRight<kF32Fraction>(top + all(0x200000)) - all(2));
  }
  const Floats wanted = scales.kind == Fp4Scales::Kind::kDivided
                            ? as_floats(top) / each(kLargestFp4) * each(scales.global)
                            : as_floats(top) / each(kLargestFp4 * scales.global);
  return within_range<kBlock>(round_to<3, -6>(at_most(wanted, scalar::kLargestFp8)).code);
}

// In units, when the largest magnitude is `top` of them.
template <size_t kPairs>
HWY_INLINE Floats norm_of_errors(const std::array<Shorts, kPairs>& fractions, Floats top) {
  // A quotient's high byte counts quarters, which is enough to tell the nearest code up to 4.
  static_assert(scalar::kFp4Unit == 4 * 256);
  alignas(16) static constexpr std::array<uint8_t, 16> kNearest = {0, 2, 2,  4,  4,  6,  6,  8,
                                                                   8, 8, 12, 12, 12, 12, 16, 16};
  const auto table = hn::LoadDup128(kBytes, kNearest.data());
  const auto last = hn::BitCast(kBytes, hn::Set(kShorts, 15 << 8));
  const Words integer = bits_of(at_most(top, scalar::kFp4QuotientLimit) + each(kIntegral));
  const Shorts ratio = low_halves(integer, integer);
  Words sum = all(0);
  Words rest = all(0);
  HWY_UNROLL(8)
  for (size_t pair = 0; pair < kPairs; ++pair) {
    const Shorts quotient = hn::MulFixedPoint15(fractions[pair], ratio);
    const auto nearest = hn::TableLookupBytes(table, hn::Min(hn::BitCast(kBytes, quotient), last));
    // The second is the smaller from 5 on, where 6 is the nearest.
    const Shorts error = hn::Min(quotient - hn::BitCast(kShorts, nearest),
                                 hn::Set(kShorts, 6 * scalar::kFp4Unit) - quotient);
    sum = hn::ReorderWidenMulAccumulate(kWords, error, error, sum, rest);
  }
  return hn::Sqrt(hn::ConvertTo(kFloats, hn::RearrangeToOddPlusEven(sum, rest)));
}

template <size_t kBlock, size_t kSteps>
HWY_INLINE Words search(const Blocks<kBlock>& values, Floats largest, Words nearest,
                        const std::array<int32_t, kSteps>& steps, const Fp4Scales& scales) {
  const Floats factor =
      each(scalar::kFp4Fractions) / hn::Max(largest, each(scalar::kFp4LeastSearched));
  const auto fraction = [&](size_t at) HWY_ATTR {
    return bits_of(hn::Abs(as_floats(values[at])) * factor + each(kIntegral));
  };
  std::array<Shorts, kBlock / 2> fractions;
  HWY_UNROLL(8)
  for (size_t pair = 0; pair < kBlock / 2; ++pair) {
    fractions[pair] = low_halves(fraction(2 * pair), fraction(2 * pair + 1));
  }
  // Each stage for all scales at once, so that the divisions overlap.
  std::array<Words, kSteps + 1> bytes;
  std::array<Floats, kSteps + 1> tops;
  std::array<Floats, kSteps + 1> norms;
  for (size_t i = 0; i <= kSteps; ++i) {
    bytes[i] = i == 0 ? nearest : within_range<kBlock>(nearest + all(steps[i - 1]));
    tops[i] = largest / hn::Abs(chosen_factors<kBlock>(bytes[i], scales)) * each(scalar::kFp4Unit);
  }
  for (size_t i = 0; i <= kSteps; ++i) norms[i] = norm_of_errors(fractions, tops[i]);
  Words best = nearest;
  Floats least = hn::IfThenZeroElse(largest < each(scalar::kFp4LeastSearched),
                                    (norms[0] - each(scalar::kFp4Doubt)) / tops[0]);
  for (size_t i = 1; i <= kSteps; ++i) {
    const Floats error = (norms[i] + each(scalar::kFp4Doubt)) / tops[i];
    const auto wins = hn::And(tops[i] < each(scalar::kFp4MostQuotient), error < least);
    best = hn::IfThenElse(hn::RebindMask(kWords, wins), bytes[i], best);
    least = hn::IfThenElse(wins, error, least);
  }
  return best;
}

template <size_t kBlock>
HWY_INLINE void write_codes(const Blocks<kBlock>& values, Floats factor, std::byte* to,
                            Squares& squares) {
  // Under a scale of zero, every code is zero.
  const Floats divisor =
      hn::IfThenElse(factor == hn::Zero(kFloats), as_floats(all(kF32Infinity)), factor);
  std::array<Words, kBlock / 8> words;
  for (size_t word = 0; word < kBlock / 8; ++word) {
    Words codes = all(0);
    HWY_UNROLL(8)
    for (size_t place = 1; place <= 8; ++place) {
      const Floats value = as_floats(values[8 * word + 8 - place]);
      const Floats quotient = value / divisor;
      const Rounded rounded = round_to<1, 0>(hn::Min(hn::Abs(quotient), each(kLargestFp4)));
      squares.add(hn::Abs(value), rounded.magnitude, hn::Abs(factor));
      codes =
          hn::ShiftLeft<4>(codes) | rounded.code | (hn::ShiftRight<28>(bits_of(quotient)) & all(8));
    }
    words[word] = codes;
  }
  std::array<int32_t, kLanes * kBlock / 8> ordered;
  if constexpr (kBlock == kNvfp4Block) {
    hn::StoreInterleaved2(words[0], words[1], kWords, ordered.data());
  } else {
    hn::StoreInterleaved4(words[0], words[1], words[2], words[3], kWords, ordered.data());
  }
  std::memcpy(to, ordered.data(), sizeof ordered);
}

HWY_INLINE Words load_bytes(const std::byte* from) {
  return hn::PromoteTo(kWords, hn::LoadU(kCodes, reinterpret_cast<const uint8_t*>(from)));
}

// A block for each lane.
template <size_t kBlock>
HWY_NOINLINE bool encode_blocks(const std::byte* from, bool wide, const Fp4Scales& scales,
                                Fp4Choice choice, std::byte* codes, std::byte* scale_bytes,
                                Squares& sums) {
  Blocks<kBlock> values;
  const Words top = load_blocks(from, wide, values);
  if (!hn::AllTrue(kWords, top < all(scalar::kUnencodable))) return false;
  Words bytes =
      choice == Fp4Choice::kGiven ? load_bytes(scale_bytes) : nearest_bytes<kBlock>(top, scales);
  if (choice == Fp4Choice::kSearched) {
    if constexpr (kBlock == kNvfp4Block) {
      bytes = search(values, as_floats(top), bytes, scalar::kNvfp4Steps, scales);
    } else {
      bytes = search(values, as_floats(top), bytes, scalar::kMxfp4Steps, scales);
    }
  }
  if (choice != Fp4Choice::kGiven) store_codes(bytes, scale_bytes);
  const Floats factor = factors_of<kBlock>(bytes, scales);
  if (!hn::AllTrue(kWords, bits_of(hn::Abs(factor)) < all(kF32Infinity))) return false;
  Squares squares = sums;
  write_codes(values, factor, codes, squares);
  sums = squares;
  return true;
}

// Fewer blocks than lanes, beside blocks of zeros.
template <size_t kBlock>
bool encode_few(const std::byte* from, bool wide, const Fp4Scales& scales, Fp4Choice choice,
                std::byte* codes, std::span<std::byte> bytes, Squares& squares) {
  std::array<std::byte, kLanes * kBlock * 4> padded{};
  std::array<std::byte, kLanes * kBlock / 2> all_codes;
  std::array<std::byte, kLanes> all_bytes{};
  const bool given = choice == Fp4Choice::kGiven;
  std::memcpy(padded.data(), from, bytes.size() * kBlock * (wide ? 4 : 2));
  if (given) std::ranges::copy(bytes, all_bytes.begin());
  if (!encode_blocks<kBlock>(padded.data(), wide, scales, choice, all_codes.data(),
                             all_bytes.data(), squares)) {
    return false;
  }
  std::memcpy(codes, all_codes.data(), bytes.size() * kBlock / 2);
  if (!given) std::memcpy(bytes.data(), all_bytes.data(), bytes.size());
  return true;
}

template <size_t kBlock>
bool encode_lines(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice,
                  const Fp4Planes& out, Loss* loss) {
  const bool wide = in.encoding == Encoding::kF32;
  const size_t block_bytes = kBlock * (wide ? 4 : 2);
  const size_t blocks = static_cast<size_t>(in.length) / kBlock;
  const size_t whole = blocks - blocks % kLanes;
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    std::byte* codes = out.codes.line(line);
    std::byte* bytes = out.scales.line(line);
    Squares squares{hn::Zero(kFloats), hn::Zero(kFloats)};
    for (size_t at = 0; at < whole; at += kLanes) {
      if (!encode_blocks<kBlock>(from + at * block_bytes, wide, scales, choice,
                                 codes + at * kBlock / 2, bytes + at, squares)) {
        return false;
      }
    }
    if (whole < blocks &&
        !encode_few<kBlock>(from + whole * block_bytes, wide, scales, choice,
                            codes + whole * kBlock / 2, {bytes + whole, blocks - whole}, squares)) {
      return false;
    }
    if (loss != nullptr) squares.add_to(*loss);
  }
  return true;
}

bool to_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice, const Fp4Planes& out,
            Loss* loss) {
  if (scales.block() == kNvfp4Block)
    return encode_lines<kNvfp4Block>(in, scales, choice, out, loss);
  return encode_lines<kMxfp4Block>(in, scales, choice, out, loss);
}

// Eight codes.
HWY_INLINE void decode_word(const std::byte* codes, float factor, std::byte* out) {
  constexpr hn::CappedTag<std::uint32_t, 8> kBits;
  constexpr hn::Rebind<float, decltype(kBits)> kValues;
  constexpr hn::Repartition<uint8_t, decltype(kBits)> kOut;
  alignas(32) static constexpr std::array<std::uint32_t, 8> kToTop = {28, 24, 20, 16, 12, 8, 4, 0};
  std::uint32_t word = 0;
  std::memcpy(&word, codes, sizeof word);
  HWY_UNROLL(2)
  for (size_t first = 0; first < 8; first += hn::MaxLanes(kBits)) {
    const auto code = hn::Set(kBits, word) << hn::Load(kBits, &kToTop[first]);
    // Read as normal numbers, the two subnormal codes are 0.5 and 0.75, and only for those is
    // 2x - 1 the smaller.
    const auto normal = hn::BitCast(kValues, (hn::ShiftRight<6>(code) & hn::Set(kBits, 7 << 22)) +
                                                 hn::Set(kBits, 126 << kF32Fraction));
    const auto magnitude =
        hn::Min(normal, hn::MulAdd(normal, hn::Set(kValues, 2), hn::Set(kValues, -1)));
    const auto value =
        hn::CopySignToAbs(magnitude, hn::BitCast(kValues, code)) * hn::Set(kValues, factor);
    hn::StoreU(hn::BitCast(kOut, value), kOut, reinterpret_cast<uint8_t*>(out + first * 4));
  }
}

void from_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                std::byte* out) {
  for (; !bytes.empty(); bytes = bytes.subspan(std::min<size_t>(kLanes, bytes.size()))) {
    const size_t count = std::min<size_t>(kLanes, bytes.size());
    std::array<std::byte, kLanes> few{};
    if (count < kLanes) std::ranges::copy(bytes, few.begin());
    const Words own = load_bytes(count < kLanes ? few.data() : bytes.data());
    std::array<float, kLanes> factors;
    hn::StoreU(factors_of<kNvfp4Block>(own, scales), kFloats, factors.data());
    for (size_t block = 0; block < count; ++block, codes += 8, out += 64) {
      const float factor = factors[block];
      decode_word(codes, factor, out);
      decode_word(codes + 4, factor, out + 32);
    }
  }
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(to_fp4);
HWY_EXPORT(from_nvfp4);

bool encode_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice,
                const Fp4Planes& out, Loss* loss) {
  require_encodable(in, scales.block());
  return HWY_DYNAMIC_DISPATCH(to_fp4)(in, scales, choice, out, loss);
}

void decode_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                  std::byte* out) {
  HWY_DYNAMIC_DISPATCH(from_nvfp4)(codes, bytes, scales, out);
}

}  // namespace reloom
#endif
