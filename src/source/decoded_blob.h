#pragma once

#include <vector>

#include "codecs/codec.h"
#include "containers/container.h"

namespace reloom {

// A quantized tensor as f32, decoded as it is read.
class DecodedBlob final : public Blob {
 public:
  // All of a plane, bare and row-major.
  struct StoredPlane {
    BlobPtr blob;
    int64_t offset = 0;
    DType dtype = DType::kU8;
    Grid grid;
  };

  DecodedBlob(CodecPtr codec, const Dims& shape, std::vector<StoredPlane> planes);

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override;
  // Several rows must be whole.
  void decode(int64_t matrix, Range rows, Range columns, std::byte* out) const;
  [[nodiscard]] Cells read_cells(size_t plane, int64_t matrix, const Window& window) const;

  CodecPtr codec_;
  Block matrix_;
  std::vector<StoredPlane> planes_;
};

}  // namespace reloom
