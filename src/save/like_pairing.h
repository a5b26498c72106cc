#pragma once

#include <vector>

#include "save/release.h"

namespace reloom {

// A model's values in the tensors that a release has them in.
struct Counterparts {
  Layout layout;  // With no codecs, but for packed experts.
  // For each of those, the release's tensor. Null if it has none. The shapes may differ.
  std::vector<const StoredTensor*> released;
};

// By the model's family if it has one, and otherwise by names. `config` is the model's.
Counterparts pair_tensors(const Model& model, const Json& config, const Release& release);

}  // namespace reloom
