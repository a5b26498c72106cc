#include "kernels/changes.h"

#include <cmath>

#include "base/checked.h"
#include "kernels/float_bits.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/changes.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool sum_outcome(const Trained& in, const float* written, Loss& loss, Survival& survival) {
  return scalar::add_outcome(in, written, loss, survival);
}

void choose_each(const Trained& in, const Candidates& candidates, std::int64_t width,
                 BlockScores& scores, CellChoice* choices) {
  scalar::choose_blocks(in, candidates, width, scores, choices);
}

void merge_bytes(const CellChoice* choices, const std::array<const std::byte*, 3>& lines,
                 std::span<std::byte> out) {
  scalar::merge_runs(choices, 1, lines, out);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::int32_t;
using std::int64_t;
using std::uint8_t;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<int32_t> kWords;
constexpr hn::ScalableTag<uint8_t> kBytes;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;

HWY_INLINE Words all(int32_t value) { return hn::Set(kWords, value); }
HWY_INLINE Words bits_of(Floats values) { return hn::BitCast(kWords, values); }
HWY_INLINE float sum_of(Floats lanes) { return hn::GetLane(hn::SumOfLanes(kFloats, lanes)); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }

// They are loaded as bytes, since they may have any alignment.
template <bool kNarrow>
HWY_INLINE Floats load_values(const std::byte* line, int64_t column) {
  const auto* from = reinterpret_cast<const uint8_t*>(line);
  if constexpr (kNarrow) {
    constexpr hn::Rebind<std::uint16_t, decltype(kWords)> kHalves;
    constexpr hn::Repartition<uint8_t, decltype(kHalves)> kHalfBytes;
    const auto halves = hn::BitCast(kHalves, hn::LoadU(kHalfBytes, from + 2 * column));
    return hn::BitCast(kFloats, hn::ShiftLeft<kBF16Dropped>(hn::PromoteTo(kWords, halves)));
  } else {
    return hn::BitCast(kFloats, hn::LoadU(kBytes, from + 4 * column));
  }
}

template <bool kNarrow>
HWY_INLINE Floats update_of(Floats values, Floats released, const float* held) {
  const Words bits = bits_of(released);
  const Words sum = bits + all(0x7FFF) + (hn::ShiftRight<kBF16Dropped>(bits) & all(1));
  Floats update = values - hn::BitCast(kFloats, hn::AndNot(all(0xFFFF), sum));
  if constexpr (!kNarrow) {
    const Floats wide = values - load(held);
    update = hn::IfThenElse(hn::Abs(wide) < hn::Abs(update), wide, update);
  }
  // Rounding by bits may turn NaN into a number. Times zero, it stays what it is.
  return hn::MulAdd(released, hn::Zero(kFloats), update);
}

template <bool kNarrow>
bool sum_columns(const Trained& in, const float* written, int64_t columns, Loss& loss,
                 Survival& survival) {
  Floats squares = hn::Zero(kFloats);
  Floats errors = squares;
  Floats updates = squares;
  Floats left = squares;
  Words any = all(0);
  for (int64_t line = 0; line < in.values.count; ++line) {
    const std::byte* from = in.values.values.line(line);
    for (int64_t column = 0, at = line * in.stride; column < columns;
         column += kLanes, at += kLanes) {
      const Floats values = load_values<kNarrow>(from, column);
      const Floats released = load(in.released + at);
      const Floats result = load(written + at);
      const Floats update = update_of<kNarrow>(values, released, in.held + at);
      const Floats error = result - values;
      any = any | bits_of(update);
      squares = hn::MulAdd(values, values, squares);
      errors = hn::MulAdd(error, error, errors);
      updates = hn::MulAdd(update, update, updates);
      left = hn::MulAdd(update, result - released, left);
    }
  }
  loss = {loss.values + sum_of(squares), loss.errors + sum_of(errors)};
  survival = {survival.update + sum_of(updates), survival.left + sum_of(left)};
  return !hn::AllTrue(kWords, (any & all(kF32Magnitude)) == all(0));
}

bool sum_outcome(const Trained& in, const float* written, Loss& loss, Survival& survival) {
  const int64_t columns = in.values.length / kLanes * kLanes;
  const auto sum = in.values.encoding == Encoding::kBF16 ? sum_columns<true> : sum_columns<false>;
  const bool updated = sum(in, written, columns, loss, survival);
  if (columns == in.values.length) return updated;
  return scalar::add_outcome(scalar::from_column(in, columns), written + columns, loss, survival) ||
         updated;
}

template <bool kNarrow>
void score_columns(const Trained& in, const Candidates& candidates, int64_t columns,
                   BlockScores& scores) {
  float* gains = scores.gains.data();
  int32_t* flags = scores.flags.data();
  const float* released = in.released;
  const float* held = in.held;
  const auto [same_scale, fresh_scale] = candidates;
  for (int64_t line = 0; line < in.values.count; ++line) {
    const std::byte* from = in.values.values.line(line);
    for (int64_t column = 0, at = line * in.stride; column < columns;
         column += kLanes, at += kLanes) {
      const Floats values = load_values<kNarrow>(from, column);
      const Floats start = load(released + at);
      const Floats same = load(same_scale + at);
      const Floats update = update_of<kNarrow>(values, start, held + at);
      const Floats same_error = same - values;
      const Floats fresh_error = load(fresh_scale + at) - values;
      Floats gain = same_error * same_error - fresh_error * fresh_error;
      Words found = hn::IfThenZeroElse(hn::RebindMask(kWords, update == hn::Zero(kFloats)),
                                       all(scalar::kUpdated)) |
                    hn::IfThenZeroElse(hn::RebindMask(kWords, same == start), all(scalar::kMoved));
      if (line > 0) {
        gain = gain + load(gains + column);
        found = found | hn::LoadU(kWords, flags + column);
      }
      hn::StoreU(gain, kFloats, gains + column);
      hn::StoreU(found, kWords, flags + column);
    }
  }
}

// It may read two vectors past them.
void join_pairs(int64_t pairs, BlockScores& scores) {
  float* gains = scores.gains.data();
  int32_t* flags = scores.flags.data();
  for (int64_t at = 0; at < pairs; at += kLanes) {
    const Floats low = load(gains + 2 * at);
    const Floats high = load(gains + 2 * at + kLanes);
    hn::StoreU(hn::ConcatEven(kFloats, high, low) + hn::ConcatOdd(kFloats, high, low), kFloats,
               gains + at);
    const Words first = hn::LoadU(kWords, flags + 2 * at);
    const Words second = hn::LoadU(kWords, flags + 2 * at + kLanes);
    hn::StoreU(hn::ConcatEven(kWords, second, first) | hn::ConcatOdd(kWords, second, first), kWords,
               flags + at);
  }
}

void choose_each(const Trained& in, const Candidates& candidates, int64_t width,
                 BlockScores& scores, CellChoice* choices) {
  constexpr hn::Rebind<uint8_t, decltype(kWords)> kChoices;
  const int64_t blocks = ceil_div(in.values.length, width);
  const int64_t columns = in.values.length / kLanes * kLanes;
  scores.gains.resize(static_cast<size_t>(blocks * width + 2 * kLanes));
  scores.flags.resize(scores.gains.size());
  const auto score =
      in.values.encoding == Encoding::kBF16 ? score_columns<true> : score_columns<false>;
  score(in, candidates, columns, scores);
  scalar::score_columns(in, candidates, columns, scores);
  for (; width % 2 == 0; width /= 2) join_pairs(blocks * width / 2, scores);
  scalar::join_scores(blocks, width, scores);
  const float* gains = scores.gains.data();
  const int32_t* flags = scores.flags.data();
  int64_t block = 0;
  for (; block + kLanes <= blocks; block += kLanes) {
    static_assert(scalar::kMoved >> 1 == static_cast<int32_t>(CellChoice::kSameScale));
    const Words found = hn::LoadU(kWords, flags + block);
    const Words best = hn::IfThenElse(
        hn::RebindMask(kWords, load(gains + block) <= hn::Zero(kFloats)), hn::ShiftRight<1>(found),
        all(static_cast<int32_t>(CellChoice::kFreshScale)));
    const Words choice = hn::IfThenElseZero(hn::TestBit(found, all(scalar::kUpdated)), best);
    hn::StoreU(hn::DemoteTo(kChoices, choice), kChoices,
               reinterpret_cast<uint8_t*>(choices + block));
  }
  for (; block < blocks; ++block) choices[block] = scalar::choice_of(gains[block], flags[block]);
}

void merge_bytes(const CellChoice* choices, const std::array<const std::byte*, 3>& lines,
                 std::span<std::byte> out) {
  constexpr size_t kVector = hn::MaxLanes(kBytes);
  size_t at = 0;
  for (; at + kVector <= out.size(); at += kVector) {
    const auto choice = hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(choices + at));
    auto merged = hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(lines[0] + at));
    for (uint8_t line = 1; line < 3; ++line) {
      merged = hn::IfThenElse(choice == hn::Set(kBytes, line),
                              hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(lines[line] + at)),
                              merged);
    }
    hn::StoreU(merged, kBytes, reinterpret_cast<uint8_t*>(&out[at]));
  }
  scalar::merge_runs(choices + at, 1, {lines[0] + at, lines[1] + at, lines[2] + at},
                     out.subspan(at));
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(sum_outcome);
HWY_EXPORT(choose_each);
HWY_EXPORT(merge_bytes);

bool add_outcome(const Trained& in, const float* written, Loss& loss, Survival& survival) {
  Loss lost = loss;
  Survival left = survival;
  const bool updated = HWY_DYNAMIC_DISPATCH(sum_outcome)(in, written, lost, left);
  // The vectors sum squares in f32, which overflows from 2e19 on.
  if (!std::isfinite(lost.values + lost.errors + left.update + left.left)) {
    return scalar::add_outcome(in, written, loss, survival);
  }
  loss = lost;
  survival = left;
  return updated;
}

void choose_blocks(const Trained& in, const Candidates& candidates, std::int64_t width,
                   BlockScores& scores, CellChoice* choices) {
  HWY_DYNAMIC_DISPATCH(choose_each)(in, candidates, width, scores, choices);
}

void merge_runs(const CellChoice* choices, std::int64_t run,
                const std::array<const std::byte*, 3>& lines, std::span<std::byte> out) {
  if (run != 1) return scalar::merge_runs(choices, run, lines, out);
  HWY_DYNAMIC_DISPATCH(merge_bytes)(choices, lines, out);
}

}  // namespace reloom
#endif
