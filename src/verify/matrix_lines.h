#pragma once

#include <span>

#include "kernels/magnitude.h"
#include "source/gatherer.h"

namespace reloom {

// One expert's share of a parameter, and the worker that reads it.
struct MatrixAt {
  const Source* source = nullptr;
  size_t parameter = 0;
  int64_t expert = 0;
  Worker* worker = nullptr;

  [[nodiscard]] int64_t size(Axis axis) const { return source->model()[parameter].size[axis]; }
  // Null unless all of it is stored in one codec. Values that were computed from a codec's are not.
  [[nodiscard]] const Fragment* coded() const;
  // Row-major. They last until the worker reads again.
  [[nodiscard]] std::span<float> read(Range rows, Range columns) const;
};

inline float peak_of(std::span<const float> values) {
  return largest_magnitude(std::as_bytes(values), DType::kF32);
}

constexpr Axis other_axis(Axis axis) { return axis == kRow ? kColumn : kRow; }

// A matrix's lines in f32, to be asked for in order. Its first reads are small, since most searches
// end at once.
class MatrixLines {
 public:
  // The most that it holds, unless one line is more.
  static constexpr int64_t kMostBytes = 4 * kMiB;

  // With `along` kColumn, the lines are rows.
  MatrixLines(const MatrixAt& matrix, Axis along) : matrix_(matrix), along_(along) {}

  [[nodiscard]] int64_t count() const { return matrix_.size(other_axis(along_)); }
  [[nodiscard]] int64_t length() const { return matrix_.size(along_); }
  [[nodiscard]] std::span<float> line(int64_t index);

 private:
  MatrixAt matrix_;
  Axis along_;
  Range held_{0, 0};
  std::span<float> values_;
};

}  // namespace reloom
