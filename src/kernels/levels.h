#pragma once

#include <cstdint>
#include <span>

// What quantized values say about those that they were rounded from, with no need of their scales.
// Neighbours share a scale, so each is a level that the others could have been rounded to.
namespace reloom {

// These many neighbours are held against each other. Every line here is whole runs, and finite.
constexpr std::int64_t kLevelRun = 16;

// How far from a level q, on either side, the value that was rounded to it may lie.
struct Leeway {
  // The lesser of this share of the way to the run's next level...
  float of_gap = 0;
  // ...and of these shares of |q| and of its block's largest magnitude, plus the floor.
  float of_level = 0;
  float of_peak = 0;
  float floor = 0;
  float clipping = 0;  // One more share of |q|, beyond the run's outermost levels.
  // For inexact arithmetic, a share of |q| plus that distance and a constant are added.
  float slack = 0;
  float blur = 0;
};

// Writes the bounds for each level. A `block` is whole runs, and the last may be shorter.
void bound_levels(std::span<const float> levels, std::int64_t block, const Leeway& leeway,
                  float* low, float* high);

// At how many places `low` is above `high`.
std::int64_t count_above(std::span<const float> low, const float* high);

// Whether two neighbours in some run are in one order in `first`, and the opposite in `second`.
// Rounding never does that.
bool has_opposite_orders(std::span<const float> first, const float* second);

namespace scalar {

void bound_levels(std::span<const float> levels, std::int64_t block, const Leeway& leeway,
                  float* low, float* high);
std::int64_t count_above(std::span<const float> low, const float* high);
bool has_opposite_orders(std::span<const float> first, const float* second);

}  // namespace scalar
}  // namespace reloom
