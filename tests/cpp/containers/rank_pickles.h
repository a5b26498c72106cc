#pragma once

#include <array>
#include <stdexcept>
#include <string>

#include "containers/zip_writer.h"

// For the fuzzer and the seeded test of pickled state dicts.
namespace reloom {

// With storages "0" of 24 bytes and "1" of 8.
inline BlobPtr archive_around(const std::string& pickle) {
  const std::array members = {zip::SmallMember{"a/data.pkl", pickle},
                              zip::SmallMember{"a/data/1", "12345678"}};
  return string_blob("archive", framed(zip::frame(members, "a/data/0", 24), std::string(24, '#')));
}

// Later code trusts this, so a breach is no Error.
inline void require_in_bounds(const Container& tensors) {
  for (const auto& [name, tensor] : tensors) {
    for (const Chunk& chunk : tensor.chunks) {
      const Dims strides =
          chunk.strides.empty() ? row_major_strides(chunk.box.shape) : chunk.strides;
      const Checksum range = chunk.checksum.value_or(Checksum{0, chunk.blob->size()});
      if (!chunk.box.lies_in(tensor.shape) || chunk.offset < range.offset ||
          chunk.length > range.offset + range.length - chunk.offset ||
          chunk.length < byte_extent(tensor.dtype, chunk.box.shape, strides)) {
        throw std::logic_error("a chunk of " + name + " lies outside its tensor or its storage");
      }
    }
  }
}

}  // namespace reloom
