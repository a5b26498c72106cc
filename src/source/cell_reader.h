#pragma once

#include <array>

#include "base/buffer.h"
#include "codecs/codec.h"
#include "source/checked_reader.h"

namespace reloom {

// Reads a quantized tensor's cells, as a codec takes them. One for each thread.
class CellReader {
 public:
  // With no reader, no CRC is checked.
  explicit CellReader(CheckedReader* reader) : reader_(reader) {}

  // The window of these rows and columns of one of its matrices, with the columns widened to whole
  // blocks. The cells are in this object's memory until the next call, and may be written to.
  Window read(const CodedTensor& coded, int64_t matrix, Range rows, Range columns);

  // Puts the cells of one plane that the window touches into the caller's memory, a line for each
  // row of cells. The window's own cells are not used.
  void read_plane(const CodedTensor& coded, int64_t matrix, size_t plane, const Window& window,
                  const Lines<std::byte>& out);

 private:
  // Lines of bytes in a plane.
  struct Runs {
    int64_t offset = 0;
    int64_t count = 0;
    int64_t size = 0;
    int64_t stride = 0;
  };

  void read_runs(const SourceChunk& chunk, const Runs& runs, const Lines<std::byte>& out);
  void read_turned(const SourceChunk& chunk, const Runs& runs, const Lines<std::byte>& out);

  CheckedReader* reader_;
  std::array<Buffer, Window::kMostPlanes> planes_;
  Buffer with_gaps_;
  Buffer unturned_;
};

// The least range of whole blocks of the codec that holds these columns of a matrix.
Range whole_columns(const Codec& codec, const Block& matrix, const Range& columns);

}  // namespace reloom
