#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plan/gatherer.h"
#include "verify/misreading.h"

namespace reloom {

// Finds where a base model's values lie in another model, which may have been trained or quantized
// since. Samples of each matrix are correlated under each known misreading, expert with expert.

// Where one expert's share of a parameter was found.
struct Match {
  size_t misreading = 0;  // 0: arranged as it should be.
  int64_t expert = 0;
  double correlation = 1;
  std::optional<double> scale{};
  // Why the evidence does not settle it. The match is then the one with no fault.
  std::string doubt{};
};

struct ParameterMatch {
  size_t parameter = 0;  // In the other model.
  std::shared_ptr<const std::vector<Misreading>> misreadings;
  std::vector<Match> experts;
};

// Parameters that may be confused with each other. Both models hold each, in one shape.
struct MatchJob {
  std::vector<Role> weights;
  std::vector<Role> biases;  // Empty, or one for each weight.
  // Otherwise the weights are known to be arranged alike, and only experts may have moved.
  bool try_misreadings = true;
};

// The workers read the other model and the base.
std::vector<ParameterMatch> match_parameters(const MatchJob& job, const Source& other,
                                             const Source& base, Worker& other_worker,
                                             Worker& base_worker);

// About how much memory that takes.
int64_t matching_memory(const Architecture& architecture);

}  // namespace reloom
