#include "kernels/levels.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/levels.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr auto kRun = static_cast<size_t>(kLevelRun);
using Floats = hn::CappedTag<float, kRun>;
using Vector = hn::Vec<Floats>;

// `outwards` is positive where the side faces away from zero.
HWY_INLINE Vector extent(Vector size, Vector outwards, Vector gap, Vector least,
                         const Leeway& leeway) {
  constexpr Floats kFloats;
  const auto is_outermost = hn::And(gap == hn::Set(kFloats, std::numeric_limits<float>::max()),
                                    outwards > hn::Zero(kFloats));
  const Vector reach = hn::Set(kFloats, leeway.of_level) * size + least +
                       hn::IfThenElseZero(is_outermost, hn::Set(kFloats, leeway.clipping) * size);
  const Vector distance = hn::Min(hn::Set(kFloats, leeway.of_gap) * gap, reach);
  return distance +
         (hn::Set(kFloats, leeway.slack) * (size + distance) + hn::Set(kFloats, leeway.blur));
}

// Less one, the bits of the least positive difference are the least unsigned number, those of the
// negative one nearest zero the least signed number, and those of zero neither.
HWY_INLINE void bound_run(const float* run, Vector least, const Leeway& leeway, float* low,
                          float* high) {
  constexpr Floats kFloats;
  constexpr hn::RebindToUnsigned<Floats> kUnsigned;
  constexpr hn::RebindToSigned<Floats> kSigned;
  const auto one = hn::Set(kUnsigned, 1);
  const auto none = hn::BitCast(kUnsigned, hn::Set(kFloats, std::numeric_limits<float>::max()));
  for (size_t at = 0; at < kRun; at += hn::Lanes(kFloats)) {
    const Vector level = hn::LoadU(kFloats, run + at);
    auto above = none - one;
    auto below = hn::BitCast(kSigned, hn::Neg(hn::BitCast(kFloats, above)));
    for (size_t other = 0; other < kRun; ++other) {
      // A difference of -0 wraps to the largest signed number, which is no least of either kind.
      const auto bits = hn::BitCast(kUnsigned, hn::Set(kFloats, run[other]) - level) - one;
      above = hn::Min(above, bits);
      below = hn::Min(below, hn::BitCast(kSigned, bits));
    }
    const Vector up = hn::BitCast(kFloats, above + one);
    const Vector down = hn::Abs(hn::BitCast(kFloats, hn::BitCast(kUnsigned, below) + one));
    const Vector size = hn::Abs(level);
    hn::StoreU(level - extent(size, hn::Neg(level), down, least, leeway), kFloats, low + at);
    hn::StoreU(level + extent(size, level, up, least, leeway), kFloats, high + at);
  }
}

void bound_blocks(std::span<const float> levels, size_t block, const Leeway& given, float* low,
                  float* high) {
  constexpr Floats kFloats;
  const Leeway leeway = given;  // Stores cannot alias a copy.
  for (size_t first = 0; first < levels.size(); first += block) {
    const size_t end = std::min(first + block, levels.size());
    Vector peak = hn::Zero(kFloats);
    for (size_t at = first; at < end; at += hn::Lanes(kFloats)) {
      peak = hn::Max(peak, hn::Abs(hn::LoadU(kFloats, &levels[at])));
    }
    const Vector least = hn::Set(kFloats, leeway.of_peak) * hn::MaxOfLanes(kFloats, peak) +
                         hn::Set(kFloats, leeway.floor);
    for (size_t at = first; at < end; at += kRun) {
      bound_run(&levels[at], least, leeway, low + at, high + at);
    }
  }
}

size_t count_greater(std::span<const float> low, const float* high) {
  constexpr Floats kFloats;
  size_t count = 0;
  for (size_t at = 0; at < low.size(); at += hn::Lanes(kFloats)) {
    count += hn::CountTrue(kFloats, hn::LoadU(kFloats, &low[at]) > hn::LoadU(kFloats, high + at));
  }
  return count;
}

bool finds_opposite(std::span<const float> first, const float* second) {
  constexpr Floats kFloats;
  auto found = hn::FirstN(kFloats, 0);
  for (size_t at = 0; at < first.size(); at += hn::Lanes(kFloats)) {
    const Vector ours = hn::LoadU(kFloats, &first[at]);
    const Vector theirs = hn::LoadU(kFloats, second + at);
    const size_t run = at - at % kRun;
    for (size_t other = run; other < run + kRun; ++other) {
      found = hn::Or(found, hn::And(ours<hn::Set(kFloats, first[other]), theirs> hn::Set(
                                kFloats, second[other])));
    }
  }
  return !hn::AllFalse(kFloats, found);
}

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(bound_blocks);
HWY_EXPORT(count_greater);
HWY_EXPORT(finds_opposite);

void bound_levels(std::span<const float> levels, std::int64_t block, const Leeway& leeway,
                  float* low, float* high) {
  HWY_DYNAMIC_DISPATCH(bound_blocks)(levels, static_cast<size_t>(block), leeway, low, high);
}

std::int64_t count_above(std::span<const float> low, const float* high) {
  return static_cast<std::int64_t>(HWY_DYNAMIC_DISPATCH(count_greater)(low, high));
}

bool has_opposite_orders(std::span<const float> first, const float* second) {
  return HWY_DYNAMIC_DISPATCH(finds_opposite)(first, second);
}

}  // namespace reloom
#endif
