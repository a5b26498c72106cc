#pragma once

#include <vector>

#include "open/saved_model.h"

namespace reloom {

// One saved iteration, and the folders around it that may describe it.
struct MegatronIteration {
  fs::path folder;
  // Both in order of trust.
  std::vector<fs::path> tokenizer_folders{};
  std::vector<fs::path> config_folders{};
};

MegatronIteration iteration_of(const SavedModel& saved);

}  // namespace reloom
