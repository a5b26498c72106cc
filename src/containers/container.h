#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/blob.h"
#include "codecs/format.h"
#include "tensor/box.h"

namespace reloom {

// A range of a blob, with the CRC-32 that its writer recorded.
struct Checksum {
  int64_t offset = 0;
  int64_t length = 0;
  std::uint32_t crc = 0;
};

// A box of a tensor, and the bytes that hold it.
struct Chunk {
  enum class Framing : std::uint8_t {
    kNone,      // The bytes are the elements.
    kTorchZip,  // The bytes are a torch.save archive of one tensor.
  };

  Box box;
  BlobPtr blob;
  int64_t offset = 0;
  int64_t length = 0;
  Framing framing = Framing::kNone;
  Dims strides{};                      // Unframed only, in elements. Empty: row-major.
  std::optional<Checksum> checksum{};  // Unframed only. Several chunks may share its range.
};

// Its chunks lie inside its shape and inside their blobs, but may leave holes or overlap.
struct ContainerTensor {
  DType dtype = DType::kBF16;
  Dims shape;
  std::vector<Chunk> chunks;
  // If its values are computed as they are read: how the ones that they come from are stored. On
  // a quantized tensor's codes, it stands in for the codec.
  std::optional<Format> computed_from{};
  // Its shape, if that has more axes than Dims holds. `shape` then has the last ones joined.
  std::vector<int64_t> long_shape{};
};

// The tensors of a checkpoint, by name. It knows nothing of models.
using Container = std::map<std::string, ContainerTensor, std::less<>>;

// Throws if one checkpoint may not have so many.
void check_tensor_count(size_t count);

// Where a chunk's elements are in its blob. All of them lie inside it, and inside the checksum's
// range if there is one.
struct Payload {
  int64_t offset = 0;  // Of the first element.
  Dims strides;        // In elements, and not negative.
  std::optional<Checksum> checksum;
};

// Reads the chunk's framing, if it has any, and checks it against `dtype` and the chunk's shape.
// Errors name the file; the caller adds the tensor.
Payload locate_payload(const Chunk& chunk, DType dtype);

// The same elements under a shape that joins neighbouring axes, as in tensor/fold.h. It reads the
// chunks' framing. `cuts` counts the chunks that this adds, of which too many are an error.
ContainerTensor folded(const ContainerTensor& tensor, const Dims& shape, int64_t& cuts);

// The bytes that a writer puts around a row-major payload.
struct Frame {
  std::string head;
  std::string tail;
  std::vector<size_t> crc_positions;  // Where in `tail` the payload's CRC-32 goes, little-endian.

  [[nodiscard]] std::string tail_with(std::uint32_t crc) const;
};

// The frame with the payload inside it, and the CRC filled in.
std::string framed(Frame frame, std::string_view payload);

// The bytes from a tensor's first element to the end of its last. Strides may not be negative.
int64_t byte_extent(DType dtype, const Dims& shape, const Dims& strides);

}  // namespace reloom
