#pragma once

#include <string_view>
#include <vector>

#include "kernels/levels.h"
#include "verify/matrix_lines.h"

namespace reloom {

// What all encodings of one precision have in common.
struct Ladder {
  std::string_view precision;
  int bits = 0;
  bool is_integer = false;
  Leeway leeway;  // Its floor and blur are shares of the matrix's typical magnitude.
};

// Null for a precision that is not known here.
const Ladder* ladder_of(const Codec& codec);

// How one matrix is quantized, as far as that shows.
struct Quantized {
  const Ladder* ladder = nullptr;
  const Codec* codec = nullptr;  // Null if it was decoded since.
  Axis along = kColumn;          // That blocks run along.
  int64_t block = kLevelRun;     // Of `places`.
  // Where in a line each place of its runs is, so that no run has two scales. Empty if the line is
  // whole runs as it lies.
  std::vector<int64_t> places{};
  bool regrouped = false;  // `places` does more than fill up the last run.
  Leeway leeway{};
  float scale_error = 0;  // The most that a block's scale moved after its codes were chosen.
};

// Its codec's way, or else each that a sample of its values lies on, the narrowest first. `typical`
// is the root of its mean square.
std::vector<Quantized> ways_quantized(const MatrixAt& matrix, double typical);

// For a matrix that was only rounded to 16 bits.
Quantized unquantized(const MatrixAt& matrix);

}  // namespace reloom
