#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>

#include "base/runner.h"
#include "plan/output_tensor.h"
#include "source/checked_reader.h"

namespace reloom {

// The largest magnitudes of matrices, for codecs that scale a matrix as a whole. Every task of a
// matrix needs the same one, so they are found in a pass of their own.
class Peaks {
 public:
  // Reads what encoding these tensors needs and is not yet known, which for most codecs is nothing.
  void measure(CheckedReader& reader, std::span<const OutputTensor* const> tensors, Runner& runner);

  // For one matrix of a tensor that was measured; 0 if its codec needs none.
  [[nodiscard]] float of(const Model& model, const StoredTensor& stored, const Box& matrix) const;

 private:
  std::map<std::pair<size_t, int64_t>, float> largest_;  // By parameter and expert.
};

// For a sentence: "layers.0.experts.up, expert 3,".
std::string describe_matrix(const Model& model, size_t parameter, int64_t expert);

}  // namespace reloom
