#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/levels.h"

namespace reloom::scalar {
namespace {

constexpr auto kRunSize = static_cast<size_t>(kLevelRun);
constexpr float kNoLevel = std::numeric_limits<float>::max();

// `direction` is 1 or -1.
float extent_of(float level, float direction, std::span<const float> run, float peak,
                const Leeway& leeway) {
  float gap = kNoLevel;
  for (const float other : run) {
    if (const float way = direction * (other - level); way > 0) gap = std::min(gap, way);
  }
  const float size = std::abs(level);
  float reach = leeway.of_level * size + (leeway.of_peak * peak + leeway.floor);
  if (gap == kNoLevel && direction * level > 0) reach += leeway.clipping * size;
  const float distance = std::min(leeway.of_gap * gap, reach);
  return distance + (leeway.slack * (size + distance) + leeway.blur);
}

}  // namespace

void bound_levels(std::span<const float> levels, std::int64_t block, const Leeway& leeway,
                  float* low, float* high) {
  for (size_t first = 0; first < levels.size(); first += static_cast<size_t>(block)) {
    const size_t end = std::min(first + static_cast<size_t>(block), levels.size());
    float peak = 0;
    for (size_t at = first; at < end; ++at) peak = std::max(peak, std::abs(levels[at]));
    for (size_t at = first; at < end; ++at) {
      const auto run = levels.subspan(at - at % kRunSize, kRunSize);
      low[at] = levels[at] - extent_of(levels[at], -1, run, peak, leeway);
      high[at] = levels[at] + extent_of(levels[at], 1, run, peak, leeway);
    }
  }
}

std::int64_t count_above(std::span<const float> low, const float* high) {
  std::int64_t count = 0;
  for (size_t at = 0; at < low.size(); ++at) count += low[at] > high[at] ? 1 : 0;
  return count;
}

bool has_opposite_orders(std::span<const float> first, const float* second) {
  for (size_t at = 0; at < first.size(); ++at) {
    const size_t run = at - at % kRunSize;
    for (size_t other = run; other < run + kRunSize; ++other) {
      if (first[at] < first[other] && second[at] > second[other]) return true;
    }
  }
  return false;
}

}  // namespace reloom::scalar
