#pragma once

#include "base/buffer.h"
#include "source/cell_reader.h"

namespace reloom {

// Holds a window of a quantized tensor, and decodes a few of its rows at a time to f32. Unless the
// tensor is tolerant, a scale that makes a value NaN or infinite is an error. One for each thread.
class Decoder {
 public:
  explicit Decoder(CheckedReader* reader) : cells_(reader) {}

  // How much of so many rows and columns to hold at once. If they are to be transposed, it is
  // narrow enough to decode many rows together.
  static Block window_size(const CodedTensor& coded, const Block& wanted, bool transposes);

  void hold(const CodedTensor& coded, int64_t matrix, Range rows, Range columns);
  // Those that are held, which may be more than were asked for.
  [[nodiscard]] Range columns() const { return window_.columns; }

  // Every `step`th of these rows of the matrix, in all the columns that are held.
  void decode(Range rows, int64_t step, const Lines<std::byte>& out) const;
  // The same in the buffer, of which it gives these columns.
  SourceLines decode(Range rows, int64_t step, Range columns, Buffer& buffer) const;

 private:
  void check_finite(const Window& part, const Lines<std::byte>& out) const;

  CellReader cells_;
  const CodedTensor* coded_ = nullptr;
  int64_t matrix_ = 0;
  Window window_;
};

}  // namespace reloom
