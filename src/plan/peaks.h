#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/fork.h"
#include "plan/output_tensor.h"
#include "source/gatherer.h"

namespace reloom {

// The largest magnitudes of matrices, for codecs that scale a matrix as a whole. Each is found when
// a task first needs it, so that encoding then finds the values in the page cache, however large
// the model. Any thread may ask, and those that need the same matrix share the reading.
class Peaks {
 public:
  // Of all an output's tensors, also those that another part writes.
  Peaks(const Source& source, std::span<const OutputTensor* const> tensors);

  // What a new scale for this matrix of a first plane must hold. Nothing if its codec has no such
  // scale, or if the release's holds all the matrices that share it.
  std::optional<float> of(const OutputTensor& tensor, int64_t matrix, Worker& worker);
  // For values that are elsewhere: a matrix's own largest magnitude, so that it is not read.
  void give(const OutputTensor& tensor, int64_t matrix, float largest);

 private:
  struct Progress {
    float largest = 0;
    bool complete = false;
    size_t next = 0;                 // The first slab that nobody has begun.
    std::vector<size_t> unfinished;  // Those before it that are being read, or failed.
  };

  float largest_in(const OutputTensor& tensor, int64_t matrix, Worker& worker);

  const Source& source_;
  std::vector<std::vector<const OutputTensor*>> groups_;
  std::map<const OutputTensor*, size_t> group_of_;
  ForkSafeMutex mutex_;
  std::map<std::pair<const OutputTensor*, int64_t>, Progress> progress_;
};

// The whole of one of a tensor's matrices.
Box matrix_box(const Dims& shape, int64_t matrix);

// For a sentence: "layers.0.experts.up, expert 3,".
std::string describe_matrix(const Model& model, size_t parameter, int64_t expert);

}  // namespace reloom
