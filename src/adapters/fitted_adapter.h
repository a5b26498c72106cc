#pragma once

#include <vector>

#include "adapters/changes.h"

namespace reloom {

// An adapter of any form, read and found to fit a model.
struct FittedAdapter {
  // The model that `changes` are numbered by: the one given, untied or with another number of
  // tokens if the adapter needs that. Its notes say so.
  Checkpoint base;
  Changes changes;
  fs::path folder{};
  std::vector<fs::path> inputs{};  // The adapter's files.
};

// For tensors under PEFT's names, as it saves them or as a state dict has them. It fills in `base`
// and `changes`.
FittedAdapter fit_adapter(Checkpoint base, const AdapterSettings& settings,
                          const Container& tensors);

}  // namespace reloom
