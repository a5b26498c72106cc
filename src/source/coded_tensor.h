#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "codecs/codec.h"
#include "containers/container.h"
#include "layouts/layout.h"

namespace reloom {

class SourceChunk;

// A source's quantized tensor.
struct CodedTensor {
  struct BoundPlane {
    const SourceChunk* chunk = nullptr;
    Grid grid;
  };

  [[nodiscard]] const Codec& codec() const { return *stored->codec; }

  const StoredTensor* stored = nullptr;
  std::vector<BoundPlane> planes;
};

// Which of the codecs that a config declares holds the tensor of this name, if any. The names and
// dtypes of the planes tell, and it is an error if they suit two. Those that need rows are left
// out.
CodecPtr find_codec(std::span<const CodecPtr> declared, const Container& container,
                    std::string_view tensor);

// Whether the tensor is there, as it is or in planes.
bool holds_tensor(std::span<const CodecPtr> declared, const Container& container,
                  std::string_view tensor);

// Gives each tensor that has no codec the one that it is held in. It is an error if one looks
// quantized in a way that the config does not declare.
void attach_codecs(std::span<const CodecPtr> declared, const Container& container, Layout& layout);

// Throws unless a plane is stored as the tensor's codec can read it, and gives its grid.
Grid check_plane(const StoredTensor& tensor, size_t plane, const Container::value_type& entry);

// Whether a piece of a tensor is whole blocks of a plane, or of them all, so that its cells can
// move without the others.
bool lies_on_blocks(const Piece& piece, const Dims& shape, const Plane& plane);
bool lies_on_blocks(const Piece& piece, const Dims& shape, const Codec& codec);

}  // namespace reloom
