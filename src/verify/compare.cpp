#include "verify/compare.h"

#include <bitset>
#include <cmath>
#include <cstring>

#include "verify/tiles.h"

namespace reloom {
namespace {

// One side may be the other, rounded.
struct Rounding {
  DType dtype;
  size_t exact_side;
};
constexpr std::array<Rounding, 4> kRoundings = {
    {{DType::kBF16, 0}, {DType::kBF16, 1}, {DType::kF16, 0}, {DType::kF16, 1}}};

// Of one way of a tile, or of a whole parameter.
struct Tally {
  Difference difference;
  std::bitset<kRoundings.size()> refuted;
  bool skipped = false;  // Whether some equal values were not tried against the roundings.
  // Of a tile: each stretch that differs, and its expert.
  std::vector<std::pair<size_t, Moments>> stretches;

  void add_tile(const Tally& tile, int64_t experts) {
    difference.count += tile.difference.count;
    difference.largest = std::max(difference.largest, tile.difference.largest);
    for (size_t side = 0; side < 2; ++side) {
      difference.non_finite[side] += tile.difference.non_finite[side];
      difference.huge[side] += tile.difference.huge[side];
    }
    for (const auto& [expert, moments] : tile.stretches) {
      difference.experts.resize(static_cast<size_t>(experts));
      ExpertDifference& found = difference.experts[expert];
      found.differs = true;
      found.moments += moments;
      found.lowest_correlation = std::min(found.lowest_correlation, moments.correlation());
      difference.lowest_correlation =
          std::min(difference.lowest_correlation, found.lowest_correlation);
    }
    refuted |= tile.refuted;
    skipped |= tile.skipped;
  }
};

using Ways = std::array<Tally, 2>;

bool same_bytes(const Values& a, const Values& b) {
  return std::memcmp(a.data, b.data, static_cast<size_t>(a.count * size_of(a.dtype))) == 0;
}

// A value that overflows becomes infinite, and is compared as such.
Values cast(const Values& values, DType to, std::byte* out) {
  (void)convert_lines({plain_encoding(values.dtype), {{values.data}}, {}, 1, values.count}, to,
                      {{out}});
  return {out, values.count, to};
}

// A short step at a time, since nearly every rounding is refuted by the first.
void try_roundings(const Stretch& stretch, const Sides& sides, Ways& ways) {
  constexpr int64_t kStep = 4096;
  alignas(64) std::array<std::byte, 2 * kStep> narrow;
  alignas(64) std::array<std::byte, 4 * kStep> wide;
  for (size_t index = 0; index < kRoundings.size(); ++index) {
    const auto [dtype, exact_side] = kRoundings[index];
    const auto open = [&](size_t way) { return !ways[way].refuted[index]; };
    for (int64_t begin = 0; begin < sides[0].count && std::ranges::any_of(stretch.way, open);
         begin += kStep) {
      const int64_t size = std::min(kStep, sides[0].count - begin);
      const Values exact = sides[exact_side].part(begin, size);
      const Values found = sides[1 - exact_side].part(begin, size);
      const Values expected = cast(cast(exact, dtype, narrow.data()), exact.dtype, wide.data());
      if (same_bytes(expected, found)) continue;
      for (size_t parity = 0; const Contrast& contrast : contrast_values(expected, found)) {
        if (contrast.count != 0) ways[stretch.way[parity]].refuted.set(index);
        ++parity;
      }
    }
  }
}

// The moments leave out what is not finite, and one huge value shows in their squares.
bool rules_out_extremes(const Moments& moments, int64_t count) {
  const auto is_small = [&](size_t side) {
    const double mean = moments.mean[side];
    return moments.squares[side] + moments.count * mean * mean < double{kHuge} * kHuge / 2;
  };
  return moments.count == static_cast<double>(count) && is_small(0) && is_small(1);
}

void count_extremes(const Stretch& stretch, const Sides& sides, Ways& ways) {
  for (size_t side = 0; side < 2; ++side) {
    for (size_t parity = 0; const Census& census : count_values(sides[side])) {
      Difference& difference = ways[stretch.way[parity++]].difference;
      difference.non_finite[side] += census.non_finite;
      difference.huge[side] += census.huge;
    }
  }
}

void measure(const Stretch& stretch, const Sides& sides, Ways& ways) {
  const auto [even, odd] = contrast_values(sides[0], sides[1]);
  std::array<Contrast, 2> by_way{};
  by_way[stretch.way[0]] += even;
  by_way[stretch.way[1]] += odd;
  Moments all;
  for (size_t way = 0; way < by_way.size(); ++way) {
    const Contrast& contrast = by_way[way];
    all += contrast.moments;
    if (contrast.count == 0) continue;
    Difference& difference = ways[way].difference;
    difference.count += contrast.count;
    difference.largest = std::max(difference.largest, contrast.largest);
    ways[way].stretches.emplace_back(stretch.region[kExpert].begin, contrast.moments);
  }
  if (!rules_out_extremes(all, sides[0].count)) count_extremes(stretch, sides, ways);
}

// An MXFP4 code is below 8. The scale that means NaN is the largest.
bool has_ordinary_scales(std::span<const std::byte> scales) {
  std::byte largest{};
  for (const std::byte scale : scales) largest = std::max(largest, scale);
  return std::to_integer<int>(largest) - 127 <= std::ilogb(kHuge / 8);
}

class Comparer {
 public:
  Comparer(CheckedReader& first, CheckedReader& second, std::span<const ParameterPair> pairs,
           bool skips_equal)
      : first_(first),
        second_(second),
        pairs_(pairs),
        skips_equal_(skips_equal),
        tallies_(pairs.size()) {}

  std::vector<Tally> run(Runner& runner) && {
    const Tiling tiling(first_.source(), second_.source(), pairs_, runner.memory());
    const int count =
        runner.workers_for(tiling.tile_bytes() + tiling.band_bytes() + 2 * Gatherer::kScratch);
    std::vector<Worker> firsts = make_workers(count, first_);
    std::vector<Worker> seconds = make_workers(count, second_);
    tiling.for_each(runner, count, [&](const Tile& tile, size_t worker) {
      Ways ways = start(tile);
      compare(tile, {&firsts[worker], &seconds[worker]}, ways);
      const std::scoped_lock lock(mutex_);
      const int64_t experts = first_.source().model()[tile.parameter[0][0]].size[kExpert];
      for (size_t way = 0; way < tile.ways; ++way) {
        tallies_[tile.pair[way]].add_tile(ways[way], experts);
      }
    });
    first_.settle(&runner);
    second_.settle(&runner);
    return std::move(tallies_);
  }

 private:
  // What other tiles refuted need not be tried again.
  Ways start(const Tile& tile) {
    Ways ways{};
    const std::scoped_lock lock(mutex_);
    for (size_t way = 0; way < tile.ways; ++way)
      ways[way].refuted = tallies_[tile.pair[way]].refuted;
    return ways;
  }

  static bool same_ordinary_plane(const Tile& tile, size_t plane, const Workers& workers) {
    const LoadedTile a(tile, 0, workers[0]->gatherer, workers[0]->buffer, plane);
    const LoadedTile b(tile, 1, workers[1]->gatherer, workers[1]->buffer, plane);
    return std::memcmp(a.bytes().data(), b.bytes().data(), a.bytes().size()) == 0 &&
           (plane != kFusedScales || has_ordinary_scales(a.bytes()));
  }

  void compare(const Tile& tile, const Workers& workers, Ways& ways) const {
    if (skips_equal_ && tile.packed && same_ordinary_plane(tile, kFusedScales, workers) &&
        same_ordinary_plane(tile, kFusedCodes, workers)) {
      ways[0].skipped = ways[1].skipped = true;
      return;
    }
    visit_sides(tile, workers, [&](const Stretch& stretch, const Sides& sides) {
      if (skips_equal_ && same_and_ordinary(sides[0], sides[1])) {
        for (const size_t way : stretch.way) ways[way].skipped = true;
        return;
      }
      measure(stretch, sides, ways);
      try_roundings(stretch, sides, ways);
    });
  }

  CheckedReader& first_;
  CheckedReader& second_;
  std::span<const ParameterPair> pairs_;
  bool skips_equal_;
  std::mutex mutex_;
  std::vector<Tally> tallies_;
};

// As when Automodel consolidates some experts into bf16 and leaves others in f32.
bool mixes_dtypes(const Source& source, size_t parameter) {
  for (int64_t expert = 0; expert < source.model()[parameter].size[kExpert]; ++expert) {
    for (const Fragment& fragment : source.fragments(parameter, expert)) {
      if (fragment.encoding() != source.storage(parameter).encoding) return true;
    }
  }
  return false;
}

Difference conclude(const Tally& tally) {
  Difference difference = tally.difference;
  for (size_t index = 0; index < kRoundings.size() && difference.count != 0; ++index) {
    if (tally.refuted[index]) continue;
    difference.rounded_to = kRoundings[index].dtype;
    break;
  }
  return difference;
}

}  // namespace

std::vector<Difference> compare_values(CheckedReader& first, CheckedReader& second,
                                       std::span<const ParameterPair> pairs, Runner& runner) {
  // An equal value refutes a rounding too, if the dtype cannot hold it. Trying that everywhere
  // would slow the usual case, so the few parameters where it can matter are read again.
  std::vector<Difference> differences;
  std::vector<ParameterPair> doubtful;
  std::vector<size_t> places;
  for (const Tally& tally : Comparer(first, second, pairs, true).run(runner)) {
    differences.push_back(conclude(tally));
    if (!differences.back().rounded_to || !tally.skipped) continue;
    const ParameterPair& pair = pairs[differences.size() - 1];
    if (mixes_dtypes(first.source(), pair.first) || mixes_dtypes(second.source(), pair.second))
      continue;
    places.push_back(differences.size() - 1);
    doubtful.push_back(pairs[places.back()]);
  }
  for (size_t i = 0; const Tally& tally : Comparer(first, second, doubtful, false).run(runner)) {
    differences[places[i++]] = conclude(tally);
  }
  return differences;
}

}  // namespace reloom
