#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "adapters/factor.h"
#include "adapters/settings.h"
#include "checkpoint/checkpoint.h"

namespace reloom {

// DoRA's: once the product is added, each row is scaled to the length that these give it.
struct Magnitudes {
  Factor lengths;           // Of rank 1, numbered as the update's factors are.
  bool of_columns = false;  // As for an embedding, or a matrix that is held as [in, out].
};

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
  std::optional<Magnitudes> magnitudes{};
};

// Values that an adapter holds in full, such as modules_to_save and trained biases.
struct Replacement {
  StoredTensor place;
  ContainerTensor values;
  bool frozen = false;  // A copy of the base's own, from under a LoRA layer.
};

// PEFT's trainable tokens: rows of an embedding or a head that an adapter holds in full.
struct TrainedRows {
  size_t parameter = 0;
  std::vector<int64_t> tokens;
  Factor values;  // Its index is a place in `tokens`, and its rank a column.
};

// What an adapter does to a model, in the order in which it applies.
struct Changes {
  std::vector<Replacement> replacements;
  std::vector<TrainedRows> trained_rows;
  std::vector<Update> updates;
};

// Every one of `tensors` must find its place in the model, with the shape that the settings imply.
Changes find_changes(const AdapterSettings& settings, const Container& tensors,
                     const Checkpoint& base);

}  // namespace reloom
