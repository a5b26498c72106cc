#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace reloom {

// One saved iteration, and the folders around it that may describe it.
struct MegatronIteration {
  fs::path folder;
  std::string reason;  // Why this one was taken. Empty if the user named it.
  // Both in order of trust.
  std::vector<fs::path> tokenizer_folders{};
  std::vector<fs::path> config_folders{};
};

// Whether a finished iteration or a tracker is in `folder`, or where NeMo-RL's step has them.
bool holds_megatron_save(const fs::path& folder);

// `path` is an iteration's folder, a root that holds iterations, or a NeMo-RL run, step or policy.
std::optional<MegatronIteration> find_megatron_iteration(const fs::path& path);

}  // namespace reloom
