#include "source/coded_tensor.h"

#include <algorithm>
#include <string>

#include "base/text.h"
#include "codecs/registry.h"
#include "source/joined_blob.h"

namespace reloom {
namespace {

// In a dtype that it reads.
bool has_plane(const Codec& codec, size_t plane, const Container& container,
               std::string_view tensor) {
  const auto found = container.find(codec.plane_name(plane, tensor));
  return found != container.end() &&
         std::ranges::count(codec.planes[plane].dtypes, found->second.dtype) > 0;
}

// How well the codec suits: the planes that are there, then the fewest that are not.
std::pair<int, int> fit_of(const Codec& codec, const Container& container,
                           std::string_view tensor) {
  int found = 0;
  for (size_t plane = 0; plane < codec.planes.size(); ++plane) {
    found += has_plane(codec, plane, container, tensor) ? 1 : 0;
  }
  return {found, found - static_cast<int>(codec.planes.size())};
}

// Flat codes have the tensor's own name, any shape and almost any dtype, so only their other planes
// tell.
bool has_codes(const Codec& codec, const Container& container, std::string_view tensor) {
  if (codec.needs_rows || !has_plane(codec, 0, container, tensor)) return false;
  return !codec.planes.front().flat || fit_of(codec, container, tensor).first > 1;
}

std::string file_of(const ContainerTensor& tensor) {
  return tensor.chunks.empty() ? "" : " in " + tensor.chunks.front().blob->name();
}

void refuse_undeclared(const Container& container, const std::string& tensor) {
  const auto plain = container.find(tensor);
  if (plain != container.end() && is_weight_dtype(plain->second.dtype)) return;
  const Codec* best = nullptr;
  for (const CodecPtr& codec : codecs()) {
    if (!has_codes(*codec, container, tensor)) continue;
    if (best == nullptr ||
        fit_of(*codec, container, tensor).first > fit_of(*best, container, tensor).first) {
      best = codec.get();
    }
  }
  if (best == nullptr) return;
  const auto& [name, codes] = *container.find(best->plane_name(0, tensor));
  fail("tensor {}{} is {}, as in {}, but the config has no quantization_config that declares it",
       name, file_of(codes), name_of(codes.dtype), best->name);
}

std::string first_bytes(const Container::value_type& entry) {
  const auto& [name, tensor] = entry;
  const int64_t size = std::min(checked_mul(volume(tensor.shape), size_of(tensor.dtype)), kKiB);
  for (const Chunk& chunk : tensor.chunks) {
    if (chunk.box.shape != tensor.shape) continue;
    const Payload payload = locate_payload(chunk, tensor.dtype);
    if (is_row_major(tensor.shape, payload.strides))
      return chunk.blob->read_string(payload.offset, size);
  }
  fail("tensor {} says how its matrix is decoded, and may not be sharded or strided", name);
}

std::string describe(const Block& block) {
  const auto side = [](int64_t size) {
    return size == Block::kAll ? std::string("all") : std::to_string(size);
  };
  return fmt::format("blocks of {} x {}", side(block.rows), side(block.columns));
}

}  // namespace

CodecPtr find_codec(std::span<const CodecPtr> declared, const Container& container,
                    std::string_view tensor) {
  CodecPtr best;
  CodecPtr rival;
  for (const CodecPtr& codec : declared) {
    if (!has_codes(*codec, container, tensor) || !codec->applies_to(tensor)) continue;
    if (!best || fit_of(*codec, container, tensor) > fit_of(*best, container, tensor)) {
      best = codec;
      rival = nullptr;
    } else if (fit_of(*codec, container, tensor) == fit_of(*best, container, tensor) &&
               !codec->decodes_like(*best)) {
      rival = codec;
    }
  }
  if (rival) {
    fail("the quantization_config does not say whether tensor {} is {} in {}, or {} in {}", tensor,
         best->name, describe(best->block()), rival->name, describe(rival->block()));
  }
  return best;
}

bool holds_tensor(std::span<const CodecPtr> declared, const Container& container,
                  std::string_view tensor) {
  return container.contains(tensor) || find_codec(declared, container, tensor);
}

void attach_codecs(std::span<const CodecPtr> declared, const Container& container, Layout& layout) {
  for (StoredTensor& tensor : layout) {
    if (!tensor.codec) tensor.codec = find_codec(declared, container, tensor.name);
    if (!tensor.codec) refuse_undeclared(container, tensor.name);
  }
}

std::vector<HeldPlane> held_planes(const Codec& codec, const Container& container,
                                   std::string_view tensor) {
  std::vector<HeldPlane> held;
  for (const Plane& wanted : codec.planes) {
    const std::string name = codec.plane_name(held.size(), tensor);
    const auto entry = container.find(name);
    if (entry == container.end()) {
      fail("tensor {} is in {}, but there is no {}. Check that the checkpoint is complete", tensor,
           codec.name, name);
    }
    const ContainerTensor& stored = entry->second;
    if (std::ranges::count(wanted.dtypes, stored.dtype) == 0) {
      std::vector<std::string> names;
      names.reserve(wanted.dtypes.size());
      for (const DType dtype : wanted.dtypes) names.emplace_back(name_of(dtype));
      fail("tensor {}{} is {}, but {} holds it as {}", name, file_of(stored), name_of(stored.dtype),
           codec.name, join(names, " or "));
    }
    held.push_back({name, stored.dtype, stored.shape, [entry] { return first_bytes(*entry); }});
  }
  return held;
}

Dims values_shape(const Codec& codec, const Container& container, std::string_view tensor) {
  return codec.values_shape(held_planes(codec, container, tensor));
}

Grid check_plane(const Codec& codec, const Dims& values, size_t plane,
                 const Container::value_type& entry) {
  const Plane& wanted = codec.planes[plane];
  const std::string& name = entry.first;
  const ContainerTensor& stored = entry.second;
  if (!codec.accepts(plane, stored.shape, values)) {
    const Block block = codec.block();
    fail(
        "tensor {}{} has shape {}, but the config implies {}, for {}{}. Check that the config is "
        "this model's",
        name, file_of(stored), to_string(stored.shape), to_string(codec.plane_shape(plane, values)),
        codec.name, block == kWholeMatrix ? "" : " in " + describe(block));
  }
  return in_context("tensor " + name, [&] {
    return Grid(wanted.block, wanted.flat ? Dims{1, volume(values)} : values,
                checked_mul(volume(stored.shape), size_of(stored.dtype)));
  });
}

bool lies_on_blocks(const Piece& piece, const Dims& shape, const Plane& plane) {
  const size_t last = shape.size() - 1;
  const auto is_whole = [&](Axis axis, size_t stored, int64_t side) {
    const Along along = piece.along[axis];
    const Range range{piece.origin[stored], piece.region[axis].size};
    if (along.axis != static_cast<int>(stored)) return false;
    if (along.step != 1) return stored != last && side == 1;
    return range.begin % side == 0 && (range.size % side == 0 || range.end() == shape[stored]);
  };
  return !plane.transposed && !plane.flat && is_whole(kRow, last - 1, plane.block.rows) &&
         is_whole(kColumn, last, plane.block.columns);
}

bool lies_on_blocks(const Piece& piece, const Dims& shape, const Codec& codec) {
  return std::ranges::all_of(
      codec.planes, [&](const Plane& plane) { return lies_on_blocks(piece, shape, plane); });
}

}  // namespace reloom
