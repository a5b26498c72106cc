#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/checked.h"
#include "kernels/changes.h"
#include "kernels/float_bits.h"

namespace reloom::scalar {
namespace {

float value_in(const SourceLines& in, int64_t line, int64_t column) {
  std::uint32_t bits = 0;
  if (in.encoding == Encoding::kF32) {
    std::memcpy(&bits, in.values.line(line) + 4 * column, 4);
    return std::bit_cast<float>(bits);
  }
  std::memcpy(&bits, in.values.line(line) + 2 * column, 2);
  return std::bit_cast<float>(bits << kBF16Dropped);
}

// NaN unless both the value and the release's are finite.
float update_of(const Trained& in, float value, int64_t at) {
  if (!std::isfinite(in.released[at])) return NAN;
  const auto bits = std::bit_cast<std::uint32_t>(in.released[at]);
  const std::uint32_t rounded = (bits + 0x7FFF + (bits >> kBF16Dropped & 1)) & 0xFFFF0000;
  const float narrow = value - std::bit_cast<float>(rounded);
  if (in.values.encoding == Encoding::kBF16) return narrow;
  const float wide = value - in.held[at];
  return std::abs(wide) < std::abs(narrow) ? wide : narrow;
}

template <size_t kRun>
void merge_whole_runs(const CellChoice* choices, const std::array<const std::byte*, 3>& lines,
                      std::span<std::byte> out) {
  for (size_t at = 0; at < out.size(); at += kRun) {
    std::memmove(&out[at], lines[static_cast<size_t>(*choices++)] + at, kRun);
  }
}

}  // namespace

Trained from_column(const Trained& in, int64_t column) {
  Trained rest = in;
  rest.values.values.base[0] += column * size_of(exact_dtype(in.values.encoding));
  rest.values.length -= column;
  rest.released += column;
  rest.held += column;
  return rest;
}

bool add_outcome(const Trained& in, const float* written, Loss& loss, Survival& survival) {
  bool updated = false;
  for (int64_t line = 0; line < in.values.count; ++line) {
    for (int64_t column = 0; column < in.values.length; ++column) {
      const int64_t at = line * in.stride + column;
      const float value = value_in(in.values, line, column);
      const double update = update_of(in, value, at);
      const double error = double{written[at]} - value;
      updated |= update != 0;
      loss = {loss.values + double{value} * value, loss.errors + error * error};
      if (!std::isfinite(update)) continue;
      survival.update += update * update;
      survival.left += update * (double{written[at]} - in.released[at]);
    }
  }
  return updated;
}

void score_columns(const Trained& in, const Candidates& candidates, int64_t first,
                   BlockScores& scores) {
  std::fill(scores.gains.begin() + first, scores.gains.end(), 0.F);
  std::fill(scores.flags.begin() + first, scores.flags.end(), 0);
  for (int64_t column = first; column < in.values.length; ++column) {
    for (int64_t line = 0; line < in.values.count; ++line) {
      const int64_t at = line * in.stride + column;
      const float value = value_in(in.values, line, column);
      const float same = candidates.same_scale[at] - value;
      const float fresh = candidates.fresh_scale[at] - value;
      scores.gains[column] += same * same - fresh * fresh;
      if (update_of(in, value, at) != 0) scores.flags[column] |= kUpdated;
      if (candidates.same_scale[at] != in.released[at]) scores.flags[column] |= kMoved;
    }
  }
}

void join_scores(int64_t blocks, int64_t width, BlockScores& scores) {
  for (int64_t block = 0; block < blocks && width > 1; ++block) {
    float gain = 0;
    std::int32_t flags = 0;
    for (int64_t at = block * width; at < (block + 1) * width; ++at) {
      gain += scores.gains[at];
      flags |= scores.flags[at];
    }
    scores.gains[block] = gain;
    scores.flags[block] = flags;
  }
}

void choose_blocks(const Trained& in, const Candidates& candidates, int64_t width,
                   BlockScores& scores, CellChoice* choices) {
  const int64_t blocks = ceil_div(in.values.length, width);
  scores.gains.resize(static_cast<size_t>(blocks * width));
  scores.flags.resize(scores.gains.size());
  score_columns(in, candidates, 0, scores);
  for (; width % 2 == 0; width /= 2) join_scores(blocks * width / 2, 2, scores);
  join_scores(blocks, width, scores);
  for (int64_t block = 0; block < blocks; ++block) {
    choices[block] = choice_of(scores.gains[block], scores.flags[block]);
  }
}

void merge_runs(const CellChoice* choices, int64_t run,
                const std::array<const std::byte*, 3>& lines, std::span<std::byte> out) {
  // The usual sizes are one load and one store each, with no branch on the choice.
  switch (std::ssize(out) % run == 0 ? run : 0) {
    case 2:
      return merge_whole_runs<2>(choices, lines, out);
    case 4:
      return merge_whole_runs<4>(choices, lines, out);
    case 8:
      return merge_whole_runs<8>(choices, lines, out);
    case 16:
      return merge_whole_runs<16>(choices, lines, out);
    default:
      for (int64_t at = 0; at < std::ssize(out); at += run) {
        std::memmove(&out[at], lines[static_cast<size_t>(*choices++)] + at,
                     static_cast<size_t>(std::min(run, std::ssize(out) - at)));
      }
  }
}

}  // namespace reloom::scalar
