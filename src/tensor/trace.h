#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tensor/piece.h"

namespace reloom {

// Where each element of a tensor came from, after other tensors were cut, turned and joined to make
// it. Its size depends on those operations, and not on the number of elements.
class Trace {
 public:
  // Positions and distances are row-major, in a source (`from`) and in this tensor (`to`).
  struct Step {
    int64_t count = 1;
    int64_t from = 1;
    int64_t to = 1;
  };
  // The elements that nested loops over the steps reach.
  struct Run {
    size_t source = 0;
    int64_t from = 0;
    int64_t to = 0;
    std::vector<Step> steps;
  };

  // All of a source, as it is.
  Trace(size_t source, const Dims& shape);
  // The runs need not fill it.
  Trace(const Dims& shape, std::vector<Run> runs) : shape_(shape), runs_(std::move(runs)) {}
  static Trace concatenated(std::span<const Trace> parts, size_t axis);

  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] const std::vector<Run>& runs() const { return runs_; }
  // The source, until it is cut, turned or joined. An empty tensor has no run to tell it.
  [[nodiscard]] std::optional<size_t> whole_source() const { return whole_source_; }

  [[nodiscard]] Trace reshaped(const Dims& shape) const;
  // Its axis `i` is this one's `order[i]`.
  [[nodiscard]] Trace permuted(const Dims& order) const;
  [[nodiscard]] Trace narrowed(size_t axis, const Range& range) const;

  // Whether each element is that source's, at the same position.
  [[nodiscard]] bool is_unmoved(size_t source) const;
  // The same as pieces, where the sources are parameters of these sizes.
  [[nodiscard]] std::vector<Piece> pieces(std::span<const Dims> sizes) const;
  [[nodiscard]] int64_t count_pieces(std::span<const Dims> sizes) const;

 private:
  Dims shape_;
  std::vector<Run> runs_;
  std::optional<size_t> whole_source_;
};

// The same relation from its other side: for each source, where its elements are in `traces`.
std::vector<Trace> inverted(std::span<const Trace> traces, std::span<const Dims> source_shapes);

}  // namespace reloom
