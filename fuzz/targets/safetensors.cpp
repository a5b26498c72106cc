// A safetensors file, or if the input starts with a brace, an index.
#include "containers/safetensors.h"

#include <array>

#include "containers/bytes.h"
#include "harness.h"
#include "source/fp8_source.h"

namespace reloom::fuzz {
namespace {

void read_ends(const Container& tensors) {
  for (const auto& [name, tensor] : tensors) {
    for (const Chunk& chunk : tensor.chunks) {
      const Payload payload = locate_payload(chunk, tensor.dtype);
      (void)chunk.blob->read_string(payload.offset, std::min<int64_t>(chunk.length, 64));
    }
  }
}

void try_file(const std::string& bytes) {
  const std::array paths = {put_file(scratch() / "model.safetensors", bytes)};
  tolerate([&] { read_ends(read_safetensors_pieces(paths)); });
  tolerate([&] {
    Container tensors = read_safetensors_files(paths);
    decode_fp8_tensors(tensors, Fp8Block{2, 2});
    read_ends(tensors);
  });
}

}  // namespace

void run(const std::string& input) {
  if (input.starts_with("{\"")) {
    tolerate([&] { read_sharded_safetensors(put_file(scratch() / "index.json", input)); });
    return;
  }
  try_file(input);
  // With the length mended, so that a mutation may grow or shrink the header.
  if (const size_t end = input.rfind('}'); end != std::string::npos && end >= 8) {
    std::string length;
    append_little_endian(length, end - 7, 8);
    try_file(length + input.substr(8));
  }
}

}  // namespace reloom::fuzz
