#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "source/gatherer.h"
#include "verify/misreading.h"

namespace reloom {

// Finds where a base model's values lie in another model, which may have been trained or quantized
// since. Samples of each matrix are correlated under each known misreading, expert with expert.
// Each expert is tried only against the few that resemble it, so the time is near-linear in them.

// Some misreadings agree on half of their elements, so an unknown one can fit a known one with a
// correlation of 0.5. Noise as large as the weights themselves leaves 0.71.
constexpr double kLeastCorrelation = 0.7;

// Where one expert's share of a parameter was found.
struct Match {
  size_t misreading = 0;  // 0: arranged as it should be.
  int64_t expert = 0;
  double correlation = 1;
  std::optional<double> scale{};
  bool zeroed = false;  // On one side only.
  // Why the evidence does not settle it. The match is then the one with no fault.
  std::string doubt{};
  bool base_is_zero = false;
  float shift = 0;  // Of a norm: what was added to every value.
};

struct ParameterMatch {
  size_t parameter = 0;  // In the other model.
  std::shared_ptr<const std::vector<Misreading>> misreadings;
  std::vector<Match> experts;
  // Of a router: the rows that were not clearly found, in their own place or in another.
  std::vector<int64_t> unsure_rows{};
};

// Parameters that may be confused with each other. They are the other model's, and the base holds
// each in the same shape.
struct MatchJob {
  std::vector<size_t> weights;
  std::vector<size_t> biases;  // Empty, or one for each weight.
  // Otherwise the weights are known to be arranged alike, and only experts may have moved.
  bool try_misreadings = true;
};

// The workers read the other model and the base.
std::vector<ParameterMatch> match_parameters(const MatchJob& job, const Source& other,
                                             const Source& base, Worker& other_worker,
                                             Worker& base_worker);

// About how much memory that takes.
int64_t matching_memory(const Model& model);

}  // namespace reloom
