#include "kernels/fp4.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "kernels/float_bits.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fp4.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

#include "kernels/fp4-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool to_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice, const Fp4Planes& out,
            Loss* loss) {
  return scalar::encode_fp4(in, scales, choice, out, loss);
}

#else

// The encoder gives each lane a block of its own, so that no step reaches across lanes.
template <size_t kBlock>
using Blocks = std::array<Words, kBlock>;

constexpr hn::Repartition<std::int16_t, decltype(kWords)> kShorts;
using Shorts = hn::Vec<decltype(kShorts)>;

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

template <size_t kBlock>
constexpr auto steps_of() {
  if constexpr (kBlock == kNvfp4Block) {
    return scalar::kNvfp4Steps;
  } else {
    return scalar::kMxfp4Steps;
  }
}

// A block for each lane, with what is known of it so far.
template <size_t kBlock>
struct Group {
  static constexpr auto kSteps = steps_of<kBlock>();
  static constexpr size_t kTried = 1 + kSteps.size();

  HWY_INLINE void propose(const Fp4Scales& scales) {
    tried[0] = bytes;
    for (size_t i = 1; i < kTried; ++i) tried[i] = within_range<kBlock>(bytes + all(kSteps[i - 1]));
    for (size_t i = 0; i < kTried; ++i) {
      tops[i] =
          largest / hn::Abs(chosen_factors<kBlock>(tried[i], scales)) * each(scalar::kFp4Unit);
    }
    factor = each(scalar::kFp4Fractions) / hn::Max(largest, each(scalar::kFp4LeastSearched));
  }

  HWY_INLINE void measure() {
    const auto fraction = [&](size_t at) HWY_ATTR {
      return bits_of(hn::Abs(as_floats(values[at])) * factor + each(kIntegral));
    };
    std::array<Shorts, kBlock / 2> fractions;
    HWY_UNROLL(8)
    for (size_t pair = 0; pair < kBlock / 2; ++pair) {
      fractions[pair] = low_halves(fraction(2 * pair), fraction(2 * pair + 1));
    }
    for (size_t i = 0; i < kTried; ++i) norms[i] = norm_of_errors(fractions, tops[i]);
  }

  HWY_INLINE void choose() {
    Words best = bytes;
    Floats least = hn::IfThenZeroElse(largest < each(scalar::kFp4LeastSearched),
                                      (norms[0] - each(scalar::kFp4Doubt)) / tops[0]);
    HWY_UNROLL(8)
    for (size_t i = 1; i < kTried; ++i) {
      const Floats error = (norms[i] + each(scalar::kFp4Doubt)) / tops[i];
      const auto wins = hn::And(tops[i] < each(scalar::kFp4MostQuotient), error < least);
      best = hn::IfThenElse(hn::RebindMask(kWords, wins), tried[i], best);
      least = hn::IfThenElse(wins, error, least);
    }
    bytes = best;
  }

  Blocks<kBlock> values;
  Floats largest;
  Words bytes;
  Floats factor;  // First of the fractions, and in the end of the codes.
  std::array<Words, kTried> tried;
  std::array<Floats, kTried> tops;
  std::array<Floats, kTried> norms;
};

// Codes lie on three straight lines, of which the lowest counts. Each sum is rounded once, to even.
HWY_INLINE Words nearest_codes(Floats quotient) {
  const Floats fine = hn::MulAdd(quotient, each(2), each(kIntegral));
  const Floats middle = quotient + each(kIntegral + 2);
  const Floats coarse = hn::MulAdd(quotient, each(0.5), each(kIntegral + 4));
  const Words least = hn::Min(hn::Min(bits_of(fine), bits_of(middle)), bits_of(coarse));
  return hn::Min(least - bits_of(each(kIntegral)), all(7));
}

template <size_t kBlock>
HWY_INLINE void write_codes(const Blocks<kBlock>& values, Floats factor, std::byte* to,
                            Squares& squares) {
  alignas(16) static constexpr std::array<uint8_t, 16> kHalves = {0, 1, 2, 3, 4, 6, 8, 12};
  const auto table = hn::LoadDup128(kBytes, kHalves.data());
  const Floats half = hn::Abs(factor) * each(0.5);
  // Under a scale of zero, every code is zero.
  const Floats divisor =
      hn::IfThenElse(factor == hn::Zero(kFloats), as_floats(all(kF32Infinity)), factor);
  std::array<Words, kBlock / 8> words;
  for (size_t word = 0; word < kBlock / 8; ++word) {
    Words codes = all(0);
    Words signs = all(0);
    HWY_UNROLL(8)
    for (size_t place = 1; place <= 8; ++place) {
      const Floats value = as_floats(values[8 * word + 8 - place]);
      const Floats quotient = value / divisor;
      const Words code = nearest_codes(hn::Abs(quotient));
      const Words halves =
          hn::BitCast(kWords, hn::TableLookupBytes(table, hn::BitCast(kBytes, code)));
      squares.add(hn::Abs(value), hn::ConvertTo(kFloats, halves), half);
      codes = hn::ShiftLeft<4>(codes) + code;
      signs = hn::ShiftLeft<4>(signs) - hn::BroadcastSignBit(bits_of(quotient));
    }
    words[word] = codes | hn::ShiftLeft<3>(signs);
  }
  std::array<int32_t, kLanes * kBlock / 8> ordered;
  if constexpr (kBlock == kNvfp4Block) {
    hn::StoreInterleaved2(words[0], words[1], kWords, ordered.data());
  } else {
    hn::StoreInterleaved4(words[0], words[1], words[2], words[3], kWords, ordered.data());
  }
  for (size_t word = 0; word < kBlock / 8; ++word) {
    hn::StoreU(hn::BitCast(kBytes, hn::LoadU(kWords, &ordered[word * kLanes])), kBytes,
               reinterpret_cast<uint8_t*>(to + word * kLanes * 4));
  }
}

// Consecutive blocks of a line.
struct Stretch {
  const std::byte* values;
  std::byte* codes;
  std::byte* bytes;
  size_t blocks;
};

struct Rule {
  Fp4Scales scales;
  Fp4Choice choice;
  bool wide;
};

// Of whole groups. A stage is done for all before the next, since within one group each waits long
// for the divisions of the last.
template <size_t kBlock>
HWY_NOINLINE bool encode_groups(const Stretch& at, Rule rule, Squares& sums) {
  std::array<Group<kBlock>, kMostGroups> room;
  const std::span groups(room.data(), at.blocks / kLanes);
  const size_t group_bytes = kLanes * kBlock * (rule.wide ? 4 : 2);
  Words most = all(0);
  for (size_t i = 0; i < groups.size(); ++i) {
    const Words top = load_blocks(at.values + i * group_bytes, rule.wide, groups[i].values);
    most = hn::Max(most, top);
    groups[i].largest = as_floats(top);
  }
  if (!hn::AllTrue(kWords, most < all(scalar::kUnencodable))) return false;
  for (size_t i = 0; i < groups.size(); ++i) {
    groups[i].bytes = rule.choice == Fp4Choice::kGiven
                          ? load_bytes(at.bytes + i * kLanes)
                          : nearest_bytes<kBlock>(bits_of(groups[i].largest), rule.scales);
  }
  if (rule.choice == Fp4Choice::kSearched) {
    for (Group<kBlock>& group : groups) group.propose(rule.scales);
    for (Group<kBlock>& group : groups) group.measure();
    for (Group<kBlock>& group : groups) group.choose();
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    if (rule.choice != Fp4Choice::kGiven) store_codes(groups[i].bytes, at.bytes + i * kLanes);
    groups[i].factor = factors_of<kBlock>(groups[i].bytes, rule.scales);
    most = hn::Max(most, bits_of(hn::Abs(groups[i].factor)));
  }
  if (!hn::AllTrue(kWords, most < all(kF32Infinity))) return false;
  Squares squares = sums;
  for (size_t i = 0; i < groups.size(); ++i) {
    // The next stretch is fetched from memory while this one is computed.
    for (size_t byte = 0; byte < group_bytes; byte += 64) {
      __builtin_prefetch(at.values + (groups.size() + i) * group_bytes + byte);
    }
    write_codes(groups[i].values, groups[i].factor, at.codes + i * kLanes * kBlock / 2, squares);
  }
  sums = squares;
  return true;
}

// Fewer blocks than lanes, beside blocks of zeros.
template <size_t kBlock>
bool encode_few(const Stretch& at, const Rule& rule, Squares& squares) {
  std::array<std::byte, kLanes * kBlock * 4> values{};
  std::array<std::byte, kLanes * kBlock / 2> codes;
  std::array<std::byte, kLanes> bytes{};
  const bool given = rule.choice == Fp4Choice::kGiven;
  std::memcpy(values.data(), at.values, at.blocks * kBlock * (rule.wide ? 4 : 2));
  if (given) std::memcpy(bytes.data(), at.bytes, at.blocks);
  if (!encode_groups<kBlock>({values.data(), codes.data(), bytes.data(), kLanes}, rule, squares)) {
    return false;
  }
  std::memcpy(at.codes, codes.data(), at.blocks * kBlock / 2);
  if (!given) std::memcpy(at.bytes, bytes.data(), at.blocks);
  return true;
}

template <size_t kBlock>
bool encode_lines(const SourceLines& in, const Rule& rule, const Fp4Planes& out, Loss* loss) {
  const size_t block_bytes = kBlock * (rule.wide ? 4 : 2);
  const size_t blocks = static_cast<size_t>(in.length) / kBlock;
  for (int64_t line = 0; line < in.count; ++line) {
    Squares squares{hn::Zero(kFloats), hn::Zero(kFloats)};
    for (size_t first = 0; first < blocks;) {
      const size_t whole = std::min<size_t>((blocks - first) / kLanes, kMostGroups) * kLanes;
      const Stretch at{in.values.line(line) + first * block_bytes,
                       out.codes.line(line) + first * kBlock / 2, out.scales.line(line) + first,
                       whole > 0 ? whole : blocks - first};
      if (!(whole > 0 ? encode_groups<kBlock>(at, rule, squares)
                      : encode_few<kBlock>(at, rule, squares))) {
        return false;
      }
      first += at.blocks;
    }
    if (loss != nullptr) squares.add_to(*loss);
  }
  return true;
}

bool to_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice, const Fp4Planes& out,
            Loss* loss) {
  const Rule rule{scales, choice, in.encoding == Encoding::kF32};
  return scales.block() == kNvfp4Block ? encode_lines<kNvfp4Block>(in, rule, out, loss)
                                       : encode_lines<kMxfp4Block>(in, rule, out, loss);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(to_fp4);

bool encode_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice,
                const Fp4Planes& out, Loss* loss) {
  require_encodable(in, scales.block());
  return HWY_DYNAMIC_DISPATCH(to_fp4)(in, scales, choice, out, loss);
}

}  // namespace reloom
#endif
