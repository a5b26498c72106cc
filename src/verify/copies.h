#pragma once

#include <span>
#include <string>
#include <vector>

#include "verify/compare.h"

namespace reloom {

// The experts of one matrix that hold the very same values. Experts of zeros do not count.
struct Copies {
  std::vector<int64_t> original;  // By expert: the first with its values. Empty if none repeats.

  bool operator==(const Copies&) const = default;
  [[nodiscard]] bool any() const { return !original.empty(); }
  // After how many experts they all repeat, or 0 if they do not.
  [[nodiscard]] int64_t period() const;
  [[nodiscard]] std::string describe() const;
};

// By parameter of the model, and empty but for the experts' matrices among `parameters`. It reads a
// few values of each expert, and the whole of those that agree in them.
std::vector<Copies> find_copies(CheckedReader& reader, std::span<const size_t> parameters,
                                Runner& runner);

// Whether one side's copies took the place of other experts. An upcycled model begins as copies
// too, but each of those stays like the expert that is trained from it.
bool overwrote_experts(const Copies& own, const Copies& other, const Difference& difference);

}  // namespace reloom
