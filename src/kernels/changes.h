#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/quantize.h"

// Trained values against the quantized release that training began from.
namespace reloom {

// A value's start is what training found in its place. In bf16 that is the release's value, rounded
// to bf16. In f32 it is that or the `held` one, whichever is nearer, since a master copy may have
// been made from either. Its update is its distance from there.
struct Trained {
  SourceLines values;  // In bf16 or f32.
  const float* released = nullptr;
  const float* held = nullptr;  // The release's values as the source's dtype has them.
  std::int64_t stride = 0;      // In floats, of these and of all that are compared with them.
};

// Adds what is lost if the values become `written`. What is left of an update is how far that has
// moved from the release. False if no value has an update; NaN and infinity always have one.
bool add_outcome(const Trained& in, const float* written, Loss& loss, Survival& survival);

// Whose cells a block gets.
enum class CellChoice : std::uint8_t { kReleased, kSameScale, kFreshScale };

// What the values decode to, once encoded under the release's scales and under fresh ones.
struct Candidates {
  const float* same_scale = nullptr;
  const float* fresh_scale = nullptr;
};

// For choose_blocks(), with an entry for each column and then for each block.
struct BlockScores {
  std::vector<float> gains;  // How much less the fresh scale's squared error is.
  std::vector<std::int32_t> flags;
};

// For one row of blocks, of which the last may be narrower than `width`. A block with no update is
// the release's. Any other gets a fresh scale only if that errs less, and is the release's also if
// new codes would mean the same. Errors are summed down each column, and then in pairs as long as
// the width is even, so that every SIMD target chooses alike.
void choose_blocks(const Trained& in, const Candidates& candidates, std::int64_t width,
                   BlockScores& scores, CellChoice* choices);

// Fills `out`, in runs of `run` bytes, from the line that each one's choice names. The last run may
// be shorter, and `out` may be one of the lines.
void merge_runs(const CellChoice* choices, std::int64_t run,
                const std::array<const std::byte*, 3>& lines, std::span<std::byte> out);

namespace scalar {

bool add_outcome(const Trained& in, const float* written, Loss& loss, Survival& survival);
void choose_blocks(const Trained& in, const Candidates& candidates, std::int64_t width,
                   BlockScores& scores, CellChoice* choices);
void merge_runs(const CellChoice* choices, std::int64_t run,
                const std::array<const std::byte*, 3>& lines, std::span<std::byte> out);

// What the SIMD kernels share with these.
constexpr std::int32_t kUpdated = 1;
constexpr std::int32_t kMoved = 2;  // Under the release's scale, it decodes to another value.

// The same values from this column on.
Trained from_column(const Trained& in, std::int64_t column);
// Fills the scores from column `first` on, with zeros after the last.
void score_columns(const Trained& in, const Candidates& candidates, std::int64_t first,
                   BlockScores& scores);
// Joins each `width` neighbouring scores, in order.
void join_scores(std::int64_t blocks, std::int64_t width, BlockScores& scores);
// A gain that is NaN comes from a scale that is too small to square its error, or is no number.
constexpr CellChoice choice_of(float gain, std::int32_t flags) {
  if ((flags & kUpdated) == 0) return CellChoice::kReleased;
  if (!(gain <= 0)) return CellChoice::kFreshScale;
  return (flags & kMoved) != 0 ? CellChoice::kSameScale : CellChoice::kReleased;
}

}  // namespace scalar
}  // namespace reloom
