// The search for a group's scale. Each trial has two lanes, for the even and the odd values. They
// sum its errors in order and with no fused multiply-add, so that every target picks the same.

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/float_bits.h"
#include "kernels/integers.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/integer_scales.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool choose_scales(std::span<const float> values, const IntegerRule& rule,
                   const ScaleSearch& search, const GroupScales& out) {
  return scalar::choose_integer_scales(values, rule, search, out);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::int32_t;
using std::int64_t;

constexpr int kTrials = ScaleSearch::kTrials;
constexpr int kTrialLanes = 2 * kTrials;
using Doubled = std::array<float, kTrialLanes>;
constexpr hn::CappedTag<float, kTrialLanes> kTrial;
constexpr hn::RebindToSigned<decltype(kTrial)> kTrialBits;
constexpr int kAtOnce = hn::MaxLanes(kTrial);
using Floats = hn::Vec<decltype(kTrial)>;
// Each stage runs over this many groups, so that one group's divisions hide behind the next's.
constexpr int64_t kBatch = 16;

HWY_INLINE Floats each(float value) { return hn::Set(kTrial, value); }
HWY_INLINE Floats lanes_of(const Doubled& trials, int first) {
  return hn::LoadU(kTrial, trials.data() + first);
}

HWY_INLINE Floats each_pair(const float* values) {
  std::uint64_t pair = 0;
  std::memcpy(&pair, values, sizeof pair);
  return hn::BitCast(kTrial, hn::Set(hn::Repartition<std::uint64_t, decltype(kTrial)>(), pair));
}

Doubled doubled(const ScaleSearch::Trials& trials) {
  Doubled lanes;
  for (int lane = 0; lane < kTrialLanes; ++lane) lanes[lane] = trials[lane / 2];
  return lanes;
}

struct DoubledSearch {
  Doubled above;
  Doubled below;
  Doubled handicap;
};

struct Group {
  Doubled scales;
  Doubled zeros;
  Doubled inverses;
  Doubled weights;  // What turns each one's squared steps into the first's.
  float low;
  float high;
};

// False for a value that no encoder takes.
HWY_INLINE bool find_extremes(const float* values, int64_t count, Group& group) {
  // As integers, the positive values are in order, and so are the others once their sign is off.
  // That orders NaN too.
  const auto sign = hn::Set(kTrialBits, hwy::LimitsMin<int32_t>());
  auto highs = hn::Zero(kTrialBits);
  auto lows = hn::Zero(kTrialBits);
  const auto take = [&](Floats lanes) HWY_ATTR {
    highs = hn::Max(highs, hn::BitCast(kTrialBits, lanes));
    lows = hn::Max(lows, hn::BitCast(kTrialBits, lanes) ^ sign);
  };
  int64_t at = 0;
  for (; at + kAtOnce <= count; at += kAtOnce) take(hn::LoadU(kTrial, values + at));
  for (; at < count; ++at) take(each(values[at]));
  highs = hn::MaxOfLanes(kTrialBits, highs);
  lows = hn::MaxOfLanes(kTrialBits, lows);
  group.high = hn::GetLane(hn::BitCast(kTrial, highs));
  group.low = hn::GetLane(hn::BitCast(kTrial, lows ^ sign));
  return hn::GetLane(hn::Max(highs, lows)) < scalar::kUnencodable;
}

// As ScaleSearch::round.
class Rounding {
 public:
  HWY_INLINE explicit Rounding(const ScaleSearch& search)
      : search_(search),
        unit_(1 << search.dropped_bits),
        parity_(search.dropped_bits == 0 ? 0 : unit_),
        half_(unit_ / 2) {}

  HWY_INLINE Floats operator()(Floats value) const {
    const auto bits = hn::BitCast(kTrialBits, value);
    const auto parity = hn::Set(kTrialBits, parity_);
    // All ones, or -1, where the last bit that stays is even.
    const auto even = hn::VecFromMask(kTrialBits, (bits & parity) < parity);
    const Floats normal = hn::BitCast(
        kTrial, (bits + hn::Set(kTrialBits, half_) + even) & hn::Set(kTrialBits, -unit_));
    if (search_.least_normal == 0) return normal;
    const Floats shifter = each(search_.subnormal_shifter);
    return hn::IfThenElse(hn::Abs(value) < each(search_.least_normal), value + shifter - shifter,
                          normal);
  }

 private:
  const ScaleSearch& search_;
  int32_t unit_;
  int32_t parity_;
  int32_t half_;
};

// False if the dtype cannot hold the first scale.
HWY_INLINE bool set_trials(const ScaleSearch& search, const DoubledSearch& trials,
                           const Rounding& round, Floats lowest, Floats highest, Group& group) {
  const Floats low = each(group.low);
  const Floats high = each(group.high);
  float first = 0;
  for (int lane = 0; lane < kTrialLanes; lane += kAtOnce) {
    const Floats above = lanes_of(trials.above, lane);
    const Floats below = lanes_of(trials.below, lane);
    Floats scale =
        search.asymmetric ? round(high - low) / above : hn::Max(high / above, hn::Neg(low) / below);
    scale = hn::Max(round(scale), each(search.least));
    if (lane == 0) first = hn::GetLane(scale);
    scale = hn::Min(scale, each(search.most));
    Floats zero = hn::Zero(kTrial);
    if (search.asymmetric) {
      zero = hn::Round(hn::Min(hn::Max(round(below - round(low / scale)), lowest), highest));
    }
    const Floats ratio = scale / each(first);
    hn::StoreU(scale, kTrial, &group.scales[lane]);
    hn::StoreU(zero, kTrial, &group.zeros[lane]);
    hn::StoreU(each(1) / scale, kTrial, &group.inverses[lane]);
    hn::StoreU(ratio * ratio * lanes_of(trials.handicap, lane), kTrial, &group.weights[lane]);
  }
  return first <= search.most;
}

HWY_INLINE int best_trial(const float* values, int64_t count, Floats lowest, Floats highest,
                          const Group& group) {
  auto best = hn::Set(kTrialBits, kF32Magnitude);
  for (int lane = 0; lane < kTrialLanes; lane += kAtOnce) {
    const Floats inverse = lanes_of(group.inverses, lane);
    const Floats least = lowest - lanes_of(group.zeros, lane);
    const Floats most = highest - lanes_of(group.zeros, lane);
    const auto squared_errors = [&](const float* pair) HWY_ATTR {
      const Floats steps = each_pair(pair) * inverse;
      const Floats error = steps - hn::Min(hn::Max(hn::Round(steps), least), most);
      return error * error;
    };
    static_assert(scalar::kErrorSums == 4);
    Floats first = hn::Zero(kTrial);
    Floats second = first;
    const auto add_four = [&](const float* four) HWY_ATTR {
      first += squared_errors(four);
      second += squared_errors(four + 2);
    };
    int64_t at = 0;
    for (; at + 8 <= count; at += 8) {
      add_four(values + at);
      add_four(values + at + 4);
    }
    if (HWY_UNLIKELY(at < count)) {
      std::array<float, 8> padded{};  // Zero has a code.
      for (int64_t left = at; left < count; ++left) padded[left - at] = values[left];
      add_four(padded.data());
      add_four(padded.data() + 4);
    }
    const Floats sums = first + second;
    const Floats error = (sums + hn::Reverse2(kTrial, sums)) * lanes_of(group.weights, lane);
    // Its lowest bits say whose error it is.
    const auto trial = hn::ShiftRight<1>(hn::Iota(kTrialBits, lane));
    best = hn::Min(best, (hn::BitCast(kTrialBits, error) & hn::Set(kTrialBits, -kTrials)) | trial);
  }
  return hn::GetLane(hn::MinOfLanes(kTrialBits, best)) % kTrials;
}

bool choose_scales(std::span<const float> values, const IntegerRule& rule,
                   const ScaleSearch& search, const GroupScales& out) {
  const Rounding round(search);
  const DoubledSearch trials{doubled(search.above), doubled(search.below),
                             doubled(search.handicap)};
  const Floats lowest = each(rule.lowest());
  const Floats highest = each(rule.highest());
  const int64_t size = rule.group;
  const int64_t groups = std::ssize(values) / size;
  std::array<Group, kBatch> batch;
  for (int64_t first = 0; first < groups; first += kBatch) {
    const int64_t count = std::min(kBatch, groups - first);
    const float* from = values.data() + first * size;
    for (int64_t at = 0; at < count; ++at) {
      if (!find_extremes(from + at * size, size, batch[at])) return false;
    }
    for (int64_t at = 0; at < count; ++at) {
      if (!set_trials(search, trials, round, lowest, highest, batch[at])) return false;
    }
    for (int64_t at = 0; at < count; ++at) {
      const Group& group = batch[at];
      const int best =
          search.search ? best_trial(from + at * size, size, lowest, highest, group) : 0;
      out.scales[first + at] = group.scales[2 * best];
      out.zeros[first + at] = group.zeros[2 * best];
    }
  }
  return true;
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(choose_scales);

bool choose_integer_scales(std::span<const float> values, const IntegerRule& rule,
                           const ScaleSearch& search, const GroupScales& out) {
  return HWY_DYNAMIC_DISPATCH(choose_scales)(values, rule, search, out);
}

}  // namespace reloom
#endif
