#pragma once

#include <optional>
#include <vector>

#include "source/move.h"

namespace reloom {

// A tensor as a container will hold it: a stored tensor's values, or one plane of its blocks.
// Boxes of it are always given in values.
struct OutputTensor {
  const StoredTensor* stored = nullptr;
  Plane plane = Plane::kValues;
  DType dtype = DType::kBF16;
  bool transposes = false;          // Its rows are the source's columns.
  std::optional<Fp8Block> block{};  // If it is a plane of an FP8 tensor.
  // Its blocks are made by an Encoder, both planes at once. The scales follow the codes in a list.
  bool encodes = false;
  bool power_of_two_scales = false;
  const Chunk* verbatim = nullptr;  // If it is these bytes of an FP8 source.

  [[nodiscard]] const std::string& name() const {
    return plane == Plane::kScales ? stored->scales_name : stored->name;
  }
  [[nodiscard]] Dims shape() const;
  [[nodiscard]] int64_t bytes(const Dims& values) const;
  // Where a band starts, in bytes.
  [[nodiscard]] int64_t offset_of(const Box& band) const;
  // Of a tensor that encodes.
  [[nodiscard]] OutputTensor scales() const;

  // Adds the requests that fill `out` with this box, row-major.
  void request(const Box& box, std::byte* out, std::vector<Request>& requests) const;
};

// Without a `dtype`, it takes the narrowest one that holds its values exactly.
OutputTensor plain_output_tensor(const Source& source, const StoredTensor& stored,
                                 std::optional<DType> dtype);

// The result points into `layout`, which is checked here. With a `block`, its packed tensors are
// FP8.
std::vector<OutputTensor> output_tensors(const Source& source, const Layout& layout,
                                         std::optional<DType> dtype,
                                         std::optional<Fp8Block> block = {});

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

// Cuts a box into boxes of at most `limit` bytes, which follow each other in row-major order.
std::vector<Box> cut_into_bands(const OutputTensor& tensor, const Box& box, int64_t limit);

}  // namespace reloom
