// A safetensors file, or if the input starts with a brace, an index.
#include "containers/safetensors.h"

#include <array>
#include <vector>

#include "base/json.h"
#include "codecs/registry.h"
#include "containers/bytes.h"
#include "harness.h"
#include "layouts/carried.h"
#include "models/carried.h"
#include "source/coded_tensor.h"
#include "source/flat.h"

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

// Every dialect's usual ones, and forms that those leave out.
const std::vector<CodecPtr>& codecs_to_try() {
  static const std::vector<CodecPtr> all = [] {
    std::vector<CodecPtr> made(codecs().begin(), codecs().end());
    for (const Json& settings : parse_json(R"([
        {"quant_method": "fp8", "weight_block_size": [2, 2]},
        {"quant_method": "gptq", "bits": 4, "group_size": 16,
         "dynamic": {"a": {"bits": 2}, "b": {"bits": 3}, "c": {"bits": 8, "group_size": -1}}},
        {"quant_method": "awq", "group_size": 16},
        {"load_in_4bit": true, "bnb_4bit_quant_type": "fp4"}])")) {
      const auto declared = declared_codecs({{"quantization_config", settings}});
      made.insert(made.end(), declared.begin(), declared.end());
    }
    return made;
  }();
  return all;
}

void decode_ends(const CodecPtr& codec, const Container& tensors, const std::string& name) {
  const auto model =
      carried_model({{"model_type", "fuzz"}}, {{name, values_shape(*codec, tensors, name)}});
  Layout layout = carried_layout(*model);
  layout.front().codec = codec;
  Container planes;
  for (const std::string& key : layout.front().keys()) planes.insert(*tensors.find(key));
  const Source source(model, std::move(layout), std::move(planes));
  CheckedReader reader(source);
  Worker worker{Gatherer(reader)};
  std::array<float, 300> values{};
  const int64_t count = std::min((*model)[0].values(), std::ssize(values));
  for (const int64_t first : {int64_t{0}, (*model)[0].values() - count}) {
    gather_flat(worker, *model, 0, {first, count}, DType::kF32,
                reinterpret_cast<std::byte*>(values.data()));
  }
}

void try_file(const std::string& bytes) {
  const std::array paths = {put_file(scratch() / "model.safetensors", bytes)};
  tolerate([&] { read_ends(read_safetensors_pieces(paths)); });
  tolerate([&] {
    const Container tensors = read_safetensors_files(paths);
    read_ends(tensors);
    for (const CodecPtr& codec : codecs_to_try()) {
      for (const auto& entry : tensors) {
        const auto name = codec->tensor_with_codes(entry.first);
        if (name) tolerate([&] { decode_ends(codec, tensors, *name); });
      }
    }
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
