#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "source/cell_reader.h"
#include "verify/matrix_lines.h"

// The faults that converters make in a quantized tensor's cells, and how each is undone.
namespace reloom {

// Changes a plane's bytes, from the start of any 32-bit word on.
using Undo = std::function<void(std::span<std::byte> cells, DType dtype)>;

// For codes of so many bits, in one of word_orders().
Undo reordering(unsigned bits, std::span<const std::uint8_t> places);

struct CellFault {
  std::string_view cause;
  std::string detail;            // It follows the name of the first of these planes.
  std::map<size_t, Undo> undos;  // By plane.
};

// Every known one that this tensor could have, the simplest first.
std::vector<CellFault> known_cell_faults(const CodedTensor& coded);

std::set<const CodedTensor*> coded_tensors(const Source& source);

// The planes that hold scales as floats.
std::vector<size_t> scale_planes(const CodedTensor& coded);
// Of any of those planes' dtypes.
float scale_at(const std::byte* cells, DType dtype, int64_t index);

// The first rows and columns of a quantized matrix, as they would be with other cells.
class CodedCorner {
 public:
  // Which those are, for a matrix of any kind.
  static Block size_for(const MatrixAt& matrix);
  // Empty unless the matrix is stored quantized, with blocks along its rows.
  static std::optional<CodedCorner> of(const MatrixAt& matrix);

  [[nodiscard]] const CodedTensor& coded() const { return *fragment_->coded; }
  [[nodiscard]] std::string plane_name(size_t plane) const;
  // Row-major.
  [[nodiscard]] std::vector<float> decode(const std::map<size_t, Undo>& undos = {}) const;
  // The plane of scales that are all 1, as a loader leaves those that it was not given.
  [[nodiscard]] std::optional<size_t> unit_scales() const;

 private:
  CodedCorner(const Fragment& fragment, Block size);

  const Fragment* fragment_;
  Block size_;
  Window window_;
  std::vector<std::vector<std::byte>> cells_;  // By plane.
};

// With each of these planes undone, by name. `source` must outlive the result.
std::shared_ptr<const Source> with_cells_undone(const Source& source,
                                                const std::map<std::string, Undo>& undos);

}  // namespace reloom
