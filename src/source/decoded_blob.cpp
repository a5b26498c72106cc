#include "source/decoded_blob.h"

#include <algorithm>
#include <cstring>

#include "source/decoder.h"
#include "source/rectangles.h"

namespace reloom {
namespace {

constexpr int64_t kValueBytes = sizeof(float);

}  // namespace

DecodedBlob::DecodedBlob(const CodedTensor& coded)
    : DerivedBlob(coded.planes.front().chunk->blob().name(),
                  checked_mul(volume(coded.stored->shape), kValueBytes)),
      coded_(coded) {}

void DecodedBlob::read_through(CheckedReader* reader, int64_t offset,
                               std::span<std::byte> out) const {
  if (offset % kValueBytes != 0 || out.size() % kValueBytes != 0) {
    fail("{} is read by whole values", name());
  }
  Decoder decoder(reader);
  Buffer buffer;
  std::byte* to = out.data();
  const Range values{offset / kValueBytes, std::ssize(out) / kValueBytes};
  for (const auto& [matrix, rows, columns] :
       rectangles_of(matrix_size(coded_.stored->shape), values)) {
    for (int64_t row = rows.begin; row < rows.end(); ++row, to += columns.size * kValueBytes) {
      decoder.hold(coded_, matrix, {row, 1}, columns);
      std::memcpy(to, decoder.decode({row, 1}, 1, columns, buffer).values.line(0),
                  static_cast<size_t>(columns.size * kValueBytes));
    }
  }
}

}  // namespace reloom
