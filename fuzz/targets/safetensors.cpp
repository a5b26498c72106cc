// A safetensors file, or if the input starts with a brace, an index.
#include "containers/safetensors.h"

#include <array>

#include "base/json.h"
#include "codecs/registry.h"
#include "containers/bytes.h"
#include "harness.h"
#include "source/coded_tensor.h"
#include "source/decoded_blob.h"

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

void decode_ends(const Container& tensors) {
  const std::vector<CodecPtr> declared = declared_codecs(parse_json(
      R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]}})"));
  for (const auto& [name, codes] : tensors) {
    const StoredTensor tensor{name, codes.shape, {}, find_codec(declared, tensors, name)};
    if (!tensor.codec) continue;
    tensor.check_codec();
    std::vector<DecodedBlob::StoredPlane> planes;
    for (const std::string& key : tensor.keys()) {
      const auto found = tensors.find(key);
      if (found == tensors.end()) return;
      const Grid grid = check_plane(tensor, planes.size(), *found);
      const Chunk& chunk = found->second.chunks.front();
      planes.push_back({chunk.blob, chunk.offset, found->second.dtype, grid});
    }
    const DecodedBlob blob(tensor.codec, tensor.shape, planes);
    (void)blob.read_string(0, std::min<int64_t>(blob.size(), 64));
  }
}

void try_file(const std::string& bytes) {
  const std::array paths = {put_file(scratch() / "model.safetensors", bytes)};
  tolerate([&] { read_ends(read_safetensors_pieces(paths)); });
  tolerate([&] {
    const Container tensors = read_safetensors_files(paths);
    read_ends(tensors);
    decode_ends(tensors);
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
