#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "source/move.h"

namespace reloom {

struct RoundedRelease;

// A tensor that is no parameter, and is written byte for byte as a container holds it.
struct LooseTensor {
  StoredTensor stored;  // Of one axis, and all padding.
  Chunk bytes;
};

// A tensor as a container will hold it: a stored tensor's values, or one of its planes. Boxes of it
// are always given in values.
struct OutputTensor {
  const StoredTensor* stored = nullptr;
  DType dtype = DType::kBF16;
  bool transposes = false;  // Its rows are the source's columns.
  size_t plane = kValues;
  Grid grid{};  // Of a plane.
  // An Encoder makes all its tensor's planes at once. They follow each other in a list.
  bool encodes = false;
  const SourceChunk* verbatim = nullptr;  // If it is all of a source's plane.
  // For an encoded tensor: a release's, with the same shape, pieces and codec. Its cells are kept
  // where they still fit the values.
  const CodedTensor* released = nullptr;
  // The same for one that is not quantized, if training rounded it.
  const RoundedRelease* rounded = nullptr;
  std::shared_ptr<const LooseTensor> loose{};  // If it is one. That holds `stored`.

  // In the dtype that is dictated, or else is given, or else that the codec writes.
  static OutputTensor plane_of(const StoredTensor& stored, size_t plane,
                               std::optional<DType> dtype = {});

  [[nodiscard]] std::string name() const;
  [[nodiscard]] Dims shape() const;
  [[nodiscard]] int64_t bytes(const Dims& values) const;
  // Where a band starts, in bytes.
  [[nodiscard]] int64_t offset_of(const Box& band) const;
  // Whether a band starts its own cells of a plane. A matrix's first has those that all share.
  [[nodiscard]] bool starts_cells(const Box& band) const;
  // A copy of a plane that cannot be encoded. Its grid only parts its bytes evenly among its rows.
  [[nodiscard]] bool is_opaque() const {
    return verbatim != nullptr && stored->codec->writing != Codec::Writing::kByEncoding;
  }
  // Then the tasks of the first plane write it.
  [[nodiscard]] bool is_by_product() const { return encodes && plane > 0; }

  // Adds the requests that fill `out` with this box, row-major.
  void request(const Box& box, std::byte* out, std::vector<Request>& requests) const;
};

// Its values, whatever its codec. Without a `dtype`, in the narrowest that holds them exactly.
OutputTensor plain_output_tensor(const Source& source, const StoredTensor& stored,
                                 std::optional<DType> dtype);

// The result points into `layout`, which is checked here. `dtype` is for what has no codec.
std::vector<OutputTensor> output_tensors(const Source& source, const Layout& layout,
                                         std::optional<DType> dtype);

// One for each of the container's, which must be whole and row-major. Add them to a list after
// whatever changes its dtypes.
std::vector<OutputTensor> loose_tensors(const Container& container);

// How much of the output one task holds in memory.
struct BandLimits {
  // Under a tight limit, bands grow with a huge output, since the plan itself takes memory.
  explicit BandLimits(int64_t memory, int64_t output_bytes = 0);

  // A transposed band takes a little of every source row. So that the source is read once and in
  // order, it is a whole matrix if that fits in `transposed`.
  [[nodiscard]] int64_t for_box(const OutputTensor& tensor, const Box& box) const;

  int64_t plain;
  int64_t transposed;
};

// Cuts a box into boxes of at most `limit` bytes, which follow each other in row-major order. Those
// of a plane are whole rows of blocks, however large.
std::vector<Box> cut_into_bands(const OutputTensor& tensor, const Box& box, int64_t limit);

}  // namespace reloom
