#pragma once

#include <vector>

#include "adapters/factor.h"
#include "adapters/settings.h"
#include "checkpoint/checkpoint.h"

namespace reloom {

// Adds scale * rows * columns^T to each of these experts' shares of a parameter.
struct Update {
  size_t parameter = 0;
  Range experts;
  float scale = 1;
  Factor rows;
  Factor columns;
  int64_t first_expert = 0;  // The factors' number for the first of `experts`.
  // The factors are a convolution's: of its first axis, and of all the others in row-major order.
  bool flat = false;
};

// Values that an adapter holds in full, such as modules_to_save and trained biases.
struct Replacement {
  StoredTensor place;
  ContainerTensor values;
  bool frozen = false;  // A copy of the base's own, from under a LoRA layer.
};

// What an adapter does to a model. Updates apply after replacements.
struct Changes {
  std::vector<Replacement> replacements;
  std::vector<Update> updates;
};

// Every one of `tensors` must find its place in the model, with the shape that the settings imply.
Changes find_changes(const AdapterSettings& settings, const Container& tensors,
                     const Checkpoint& base);

}  // namespace reloom
