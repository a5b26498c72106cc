#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codecs/format.h"
#include "models/model.h"
#include "tensor/piece.h"

namespace reloom {

// How a container is to hold a tensor or a plane, where another checkpoint dictates that.
struct DictatedForm {
  std::string name;
  DType dtype = DType::kBF16;
  Dims shape;
};

struct StoredTensor {
  std::string name;
  Dims shape;  // In values, whatever the encoding.
  std::vector<Piece> pieces;
  CodecPtr codec{};  // If it is quantized. A container then holds its planes.
  // It repeats values that another tensor holds, and must equal them.
  bool replica = false;
  // Its first axis counts layers, and its pieces are in that order.
  bool stacked = false;
  // What is stored is the value plus this.
  float shift = 0;
  // Its shape in the container, where that is another than `shape`, with the same row-major order.
  std::optional<Dims> declared{};
  // Only for writing. Empty, or one for each of its keys().
  std::vector<DictatedForm> dictated{};

  // Its names in a container: its own, or one for each plane.
  [[nodiscard]] std::vector<std::string> keys() const;
  // Throws unless it can be held in its codec.
  void check_codec() const;
  // The parts of its pieces that lie in `box`, with origins counted from the box's.
  [[nodiscard]] std::vector<Piece> pieces_in(const Box& box) const;
};

// Where a model's parameters lie in named tensors. One layout serves reading and writing.
using Layout = std::vector<StoredTensor>;

// Throws unless each element of each tensor comes from exactly one piece, and each element of each
// parameter lies in exactly one tensor that is no replica. Multi-token prediction layers may be
// left out, all together.
void check_layout(const Model& model, const Layout& layout);

// Whether the model has multi-token prediction layers and the layout has no place for them.
bool omits_mtp(const Model& model, const Layout& layout);

// The rest builds layouts. Most stored tensors are rows of a few parameters, joined in some order.

// These rows of a parameter go to `position`, and on from there by `step`.
struct RowRun {
  size_t parameter = 0;
  Range rows;
  int64_t position = 0;
  int64_t step = 1;
};
using Rows = std::vector<RowRun>;

// All of each, one after another.
Rows concatenated(const Model& model, const std::vector<size_t>& parameters);
// In each of `groups` groups, that share of each, one after another.
Rows grouped(const Model& model, const std::vector<size_t>& parameters, int64_t groups);
Rows alternating(const Model& model, size_t even, size_t odd);

struct TensorForm {
  std::optional<int64_t> expert{};  // Just this one, with no axis for experts.
  bool transposed = false;          // [in, out].
};

// Shaped [expert, row, column], less the axes that its parameters lack.
StoredTensor join_rows(const Model& model, std::string name, const Rows& rows,
                       const TensorForm& form = {});

// Lengthens the first axis of a tensor of one piece to `rows`, if it is shorter.
void pad_rows(StoredTensor& tensor, int64_t rows);

// For an error about the names that a layout expects and those that are there. Empty if both are.
std::string name_faults(std::span<const std::string> missing, std::span<const std::string> unknown);

}  // namespace reloom
