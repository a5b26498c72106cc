#include "tensor/tiling.h"

#include <map>
#include <random>

#include "support/testing.h"

namespace reloom {
namespace {

// Cuts a lattice in two, by halves or by alternation, again and again.
void split(const Lattice& whole, int depth, std::mt19937& random, std::vector<Lattice>& parts) {
  const size_t axis = random() % whole.count.size();
  if (depth == 0 || whole.count[axis] < 2) return parts.push_back(whole);
  Lattice first = whole;
  Lattice second = whole;
  if (random() % 3 == 0) {
    first.count[axis] = ceil_div(whole.count[axis], 2);
    first.step[axis] = second.step[axis] = 2 * whole.step[axis];
    second.origin[axis] += whole.step[axis];
  } else {
    first.count[axis] = 1 + static_cast<int64_t>(random()) % (whole.count[axis] - 1);
    second.origin[axis] += first.count[axis] * whole.step[axis];
  }
  second.count[axis] -= first.count[axis];
  split(first, depth - 1, random, parts);
  split(second, depth - 1, random, parts);
}

std::optional<TilingFault> fault_by_counting(const Dims& shape, const std::vector<Lattice>& parts) {
  std::map<Dims, int64_t> times;
  for (int64_t i = 0; i < volume(shape); ++i) times[{i / shape[1], i % shape[1]}] = 0;
  for (const auto& [origin, count, step] : parts) {
    for (int64_t i = 0; i < volume(count); ++i) {
      ++times[{origin[0] + i / count[1] * step[0], origin[1] + i % count[1] * step[1]}];
    }
  }
  for (const auto& [position, count] : times) {
    if (count != 1) return TilingFault{position, count};
  }
  return std::nullopt;
}

TEST(Tiling, AgreesWithCounting) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Dims shape = {2 + seed % 9, 2 + seed % 7};
    std::vector<Lattice> parts;
    split({{0, 0}, shape, {1, 1}}, 4, random, parts);
    EXPECT_FALSE(find_tiling_fault(shape, parts));

    // Replacing one part with another can keep the volume, which is all that a weaker check sees.
    const Lattice other = parts[random() % parts.size()];
    parts.erase(parts.begin() + static_cast<int64_t>(random() % parts.size()));
    if (seed % 2 == 0) parts.push_back(other);
    const TilingFault none{{}, 1};
    const TilingFault found = find_tiling_fault(shape, parts).value_or(none);
    const TilingFault expected = fault_by_counting(shape, parts).value_or(none);
    EXPECT_EQ(to_string(found.position), to_string(expected.position));
    EXPECT_EQ(found.times, expected.times);
  }
}

}  // namespace
}  // namespace reloom
