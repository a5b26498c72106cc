#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "adapters/factor.h"

namespace reloom {

// Where a box of a factor goes in memory. The steps are in values.
struct Spread {
  float* to = nullptr;
  int64_t expert_step = 0;
  int64_t index_step = 0;
  int64_t rank_step = 0;
};

// Each value is multiplied by `ratio`, and rounded once.
void copy_factor(const Factor& factor, Range experts, Range indices, const Spread& out,
                 FactorCache& cache, double ratio = 1);

bool is_zero(const Factor& factor, Range experts);

// Whether one expert's share of each has the same values.
bool have_same_share(const Factor& a, int64_t expert_of_a, const Factor& b, int64_t expert_of_b);

// A factor that is put together from boxes of others, and is zero elsewhere.
struct FactorStack {
  struct Part {
    const Factor* factor = nullptr;
    int64_t first_expert = 0;  // The factor's number for the first of `experts`.
    Range experts;
    Range indices;  // The factor's. They go to `position`, and on from there by `step`.
    int64_t position = 0;
    int64_t step = 1;
    int64_t first_rank = 0;
    float scale = 1;
  };

  int64_t experts = 1;
  int64_t length = 0;
  int64_t rank = 0;
  // What a loader multiplies it by. A part with another scale has the difference folded in.
  float scale = 1;
  std::vector<Part> parts{};

  // The narrowest that loses nothing of the parts. Empty if it has none.
  [[nodiscard]] std::optional<DType> exact_dtype() const;
  [[nodiscard]] bool folds_scales() const;
  // Leaves the zeros unwritten.
  void read(Range some_experts, Range indices, Range ranks, const Spread& out,
            FactorCache& cache) const;
};

}  // namespace reloom
