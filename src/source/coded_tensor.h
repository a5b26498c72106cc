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
    const SourceChunk* chunk = nullptr;  // All of it, row-major.
    Grid grid;
  };

  [[nodiscard]] const Codec& codec() const { return bound ? *bound : *stored->codec; }

  const StoredTensor* stored = nullptr;
  std::vector<BoundPlane> planes;
  CodecPtr bound{};            // What Codec::bound_to() gave.
  DType dtype = DType::kBF16;  // What it is decoded to by default.
  // Whether a scale that makes values NaN or infinite is let pass, for `verify` to find.
  bool tolerant = false;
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

// The planes of a tensor, which refer to the container. It is an error if one is missing, or has a
// dtype that the codec does not read.
std::vector<HeldPlane> held_planes(const Codec& codec, const Container& container,
                                   std::string_view tensor);

// The shape in values of a tensor that no config describes.
Dims values_shape(const Codec& codec, const Container& container, std::string_view tensor);

// Throws unless a plane has a shape that the codec can read, and gives its grid.
Grid check_plane(const Codec& codec, const Dims& values, size_t plane,
                 const Container::value_type& entry);

// Whether a piece of a tensor is whole blocks of a plane, or of them all, so that its cells can
// move without the others.
bool lies_on_blocks(const Piece& piece, const Dims& shape, const Plane& plane);
bool lies_on_blocks(const Piece& piece, const Dims& shape, const Codec& codec);

}  // namespace reloom
