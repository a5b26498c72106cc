#pragma once

#include <span>
#include <string>
#include <vector>

#include "adapters/changes.h"

namespace reloom {

// What the config targets or saves, and the file has nothing for.
struct Omissions {
  std::vector<std::string> modules;
  std::vector<std::string> parameters;
  std::vector<std::string> saved;

  void refuse_any() const;
};

// Throws unless `changes` has something for all that the config targets or saves. PEFT would load
// such an adapter with a warning, and leave the rest untrained. `tensors` are the model's, under
// the names that any version of transformers gives them.
void require_complete(const AdapterSettings& settings, const Model& model,
                      std::span<const StoredTensor* const> tensors, const Changes& changes);

}  // namespace reloom
