#include "kernels/integers.h"

#include <algorithm>
#include <array>
#include <limits>

#include "kernels/float_bits.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/integers.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

#include "kernels/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool to_integers(std::span<const float> values, const IntegerRule& rule, const GroupScales& groups,
                 std::byte* codes, Loss& loss) {
  return scalar::encode_integers(values, rule, groups, codes, loss);
}

void from_integers(std::span<const std::byte> codes, const IntegerRule& rule,
                   const GroupScales& groups, std::byte* out) {
  scalar::decode_integers(codes, rule, groups, out);
}

void to_nibbles(const std::byte* codes, std::span<std::byte> packed) {
  scalar::pack_nibbles(codes, packed);
}

void from_nibbles(std::span<const std::byte> packed, std::byte* codes) {
  scalar::unpack_nibbles(packed, codes);
}

#else

constexpr hn::ScalableTag<std::int16_t> kHalves;
constexpr hn::Rebind<uint8_t, decltype(kHalves)> kHalfCodes;

HWY_INLINE uint8_t* as_codes(std::byte* bytes) { return reinterpret_cast<uint8_t*>(bytes); }
HWY_INLINE const uint8_t* as_codes(const std::byte* bytes) {
  return reinterpret_cast<const uint8_t*>(bytes);
}

// For what is left of a group after its whole vectors.
IntegerRule as_one_group(IntegerRule rule) {
  rule.group = std::numeric_limits<int64_t>::max();
  return rule;
}

bool to_integers(std::span<const float> values, const IntegerRule& given, const GroupScales& groups,
                 std::byte* codes, Loss& loss) {
  const IntegerRule rule = given;  // Stores of bytes could change the caller's.
  const float* from = values.data();
  const auto [scales, zeros] = groups;
  const Floats lowest = hn::Set(kFloats, rule.lowest());
  const Floats highest = hn::Set(kFloats, rule.highest());
  // Adding this rounds to nearest even, and leaves the biased code in the lowest byte. Flipping
  // that byte's top bit is adding 128.
  const Floats shifter = hn::Set(kFloats, 0x1.8p23F);
  const Words bias = all(rule.bias() + rule.flip());
  Squares squares{hn::Zero(kFloats), hn::Zero(kFloats)};
  Words top = all(0);
  for (int64_t at = 0, group = 0; at < std::ssize(values); ++group) {
    const int64_t end = at + rule.group;
    const Floats scale = hn::Set(kFloats, scales[group]);
    const Floats divisor =
        hn::IfThenElse(scale == hn::Zero(kFloats), as_floats(all(kF32Infinity)), scale);
    const Floats zero = hn::Set(kFloats, zeros[group]);
    const Words offset = hn::ConvertTo(kWords, zero) + bias;
    const Floats least = lowest - zero;
    const Floats most = highest - zero;
    for (; at + kLanes <= end; at += kLanes) {
      const Floats value = hn::LoadU(kFloats, from + at);
      top = hn::Max(top, hn::BitCast(kWords, value) & all(kF32Magnitude));
      const Floats sum = hn::Min(hn::Max(value / divisor, least), most) + shifter;
      squares.add(value, sum - shifter, scale);
      const auto code =
          hn::BitCast(hn::RebindToUnsigned<decltype(kWords)>(), hn::BitCast(kWords, sum) + offset);
      hn::StoreU(hn::TruncateTo(kCodes, code), kCodes, as_codes(codes + at));
    }
    if (HWY_UNLIKELY(at < end) &&
        !scalar::encode_integers(values.subspan(at, end - at), as_one_group(rule),
                                 {scales + group, zeros + group}, codes + at, loss)) {
      return false;
    }
    at = end;
  }
  squares.add_to(loss);
  return hn::AllTrue(kWords, top < all(scalar::kUnencodable));
}

void from_integers(std::span<const std::byte> codes, const IntegerRule& given,
                   const GroupScales& groups, std::byte* out) {
  const IntegerRule rule = given;
  const auto [scales, zeros] = groups;
  const Words flip = all(rule.flip());
  const Words bias = all(rule.bias());
  for (int64_t at = 0, group = 0; at < std::ssize(codes); ++group) {
    const int64_t end = at + rule.group;
    const Floats scale = hn::Set(kFloats, scales[group]);
    const Words zero = hn::ConvertTo(kWords, hn::Set(kFloats, zeros[group])) + bias;
    for (; at + kLanes <= end; at += kLanes) {
      const Words code = hn::PromoteTo(kWords, hn::LoadU(kCodes, as_codes(codes.data() + at)));
      const Floats value = hn::ConvertTo(kFloats, (code ^ flip) - zero) * scale;
      hn::StoreU(hn::BitCast(kBytes, value), kBytes, as_codes(out + at * 4));
    }
    if (HWY_UNLIKELY(at < end)) {
      scalar::decode_integers(codes.subspan(at, end - at), as_one_group(rule),
                              {scales + group, zeros + group}, out + at * 4);
    }
    at = end;
  }
}

void to_nibbles(const std::byte* codes, std::span<std::byte> packed) {
  int64_t at = 0;
  for (; at + 2 * kLanes <= std::ssize(packed); at += 2 * kLanes) {
    const auto pairs = hn::BitCast(kHalves, load_words(codes + 2 * at));
    const auto both = (pairs | hn::ShiftRight<4>(pairs)) & hn::Set(kHalves, 255);
    hn::StoreU(hn::DemoteTo(kHalfCodes, both), kHalfCodes, as_codes(packed.data() + at));
  }
  scalar::pack_nibbles(codes + 2 * at, packed.subspan(at));
}

void from_nibbles(std::span<const std::byte> packed, std::byte* codes) {
  int64_t at = 0;
  for (; at + 2 * kLanes <= std::ssize(packed); at += 2 * kLanes) {
    const auto both = hn::PromoteTo(kHalves, hn::LoadU(kHalfCodes, as_codes(packed.data() + at)));
    const auto pairs = (both | hn::ShiftLeft<4>(both)) & hn::Set(kHalves, 0x0F0F);
    hn::StoreU(hn::BitCast(kBytes, pairs), kBytes, as_codes(codes + 2 * at));
  }
  scalar::unpack_nibbles(packed.subspan(at), codes + 2 * at);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(to_integers);
HWY_EXPORT(from_integers);
HWY_EXPORT(to_nibbles);
HWY_EXPORT(from_nibbles);

bool encode_integers(std::span<const float> values, const IntegerRule& rule,
                     const GroupScales& groups, std::byte* codes, Loss& loss) {
  return HWY_DYNAMIC_DISPATCH(to_integers)(values, rule, groups, codes, loss);
}

void decode_integers(std::span<const std::byte> codes, const IntegerRule& rule,
                     const GroupScales& groups, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(from_integers)(codes, rule, groups, out);
}

void pack_nibbles(const std::byte* codes, std::span<std::byte> packed) {
  HWY_DYNAMIC_DISPATCH(to_nibbles)(codes, packed);
}

void unpack_nibbles(std::span<const std::byte> packed, std::byte* codes) {
  HWY_DYNAMIC_DISPATCH(from_nibbles)(packed, codes);
}

}  // namespace reloom
#endif
