#include "verify/bounds.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "base/stop_point.h"
#include "verify/tiles.h"

namespace reloom {
namespace {

void count_unshared(const Sides& sides, Difference& difference) {
  const auto is_bound = [](float value) { return std::abs(value) >= kHuge; };
  for (int64_t i = 0; i < sides[0].count; ++i) {
    const std::array values = {sides[0][i], sides[1][i]};
    // Rounding moves a huge one a little.
    const bool shared = is_bound(values[0]) && is_bound(values[1]) &&
                        std::isinf(values[0]) == std::isinf(values[1]) &&
                        std::signbit(values[0]) == std::signbit(values[1]);
    for (size_t side = 0; side < 2 && !shared; ++side) {
      if (!std::isfinite(values[side])) {
        ++difference.non_finite[side];
      } else if (is_bound(values[side])) {
        ++difference.huge[side];
      }
    }
  }
}

}  // namespace

bool may_hold_bounds(const Parameter& parameter) {
  if (parameter.module != nullptr) return parameter.unbounded;
  return parameter.shape.size() < 2 ||
         !(parameter.name.ends_with("weight") || parameter.name.ends_with("_proj"));
}

void excuse_bounds(CheckedReader& first, CheckedReader& second,
                   std::span<const ParameterPair> pairs, std::span<Difference> differences,
                   Runner& runner) {
  std::vector<size_t> due;
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const Parameter& parameter = first.source().model()[pairs[pair].first];
    if (!differences[pair].is_ordinary() && may_hold_bounds(parameter)) due.push_back(pair);
  }
  const int count = runner.workers_for(2 * Gatherer::kScratch + kMiB);
  std::vector<Worker> firsts = make_workers(count, first);
  std::vector<Worker> seconds = make_workers(count, second);
  runner.for_each(due.size(), count, [&](size_t index, size_t worker) {
    Difference& difference = differences[due[index]];
    difference.has_bounds = true;
    difference.non_finite = difference.huge = {};
    const Tiling tiling(first.source(), second.source(), pairs.subspan(due[index], 1),
                        std::min(runner.memory(), 2 * kMiB));
    for (size_t number = 0; number < tiling.size(); ++number) {
      stop_point();
      visit_sides(tiling.tile(number), {&firsts[worker], &seconds[worker]},
                  [&](const Stretch&, const Sides& sides) { count_unshared(sides, difference); });
    }
  });
}

}  // namespace reloom
