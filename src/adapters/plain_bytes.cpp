#include "adapters/plain_bytes.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "adapters/merge_base.h"
#include "adapters/plain_names.h"
#include "base/json.h"
#include "containers/striped_blob.h"
#include "layouts/carried.h"
#include "models/carried.h"

namespace reloom {
namespace {

bool is_plain(const ContainerTensor& tensor) {
  if (tensor.chunks.size() != 1) return false;
  const Chunk& chunk = tensor.chunks.front();
  const bool has_crc =
      chunk.checksum || dynamic_cast<const StripedBlob*>(chunk.blob.get()) != nullptr;
  return chunk.framing == Chunk::Framing::kNone && chunk.strides.empty() && !has_crc &&
         chunk.box.shape == tensor.shape;
}

void read_through(const Blob& blob) {
  std::vector<std::byte> buffer(static_cast<size_t>(std::min(blob.size(), kMiB)));
  for (int64_t at = 0; at < blob.size(); at += kMiB) {
    blob.read(at, std::span(buffer).first(static_cast<size_t>(std::min(blob.size() - at, kMiB))));
  }
}

}  // namespace

Container with_plain_bytes(Container tensors) {
  Container others;
  std::vector<CarriedTensor> shapes;
  for (const auto& [name, tensor] : tensors) {
    if (is_plain(tensor) || volume(tensor.shape) == 0) continue;
    others.emplace(name, tensor);
    shapes.push_back({name, tensor.shape});
  }
  if (others.empty()) return tensors;
  const auto model = carried_model(Json{{"model_type", "adapter"}}, std::move(shapes));
  const auto base = std::make_shared<MergeBase>(
      std::make_shared<Source>(model, carried_layout(*model), std::move(others)));
  for (size_t index = 0; const Parameter& parameter : model->parameters()) {
    ContainerTensor& tensor = tensors.at(parameter.name);
    const BlobPtr blob = std::make_shared<FlatValues>(base, index++, tensor.dtype);
    tensor.chunks = {{Box::whole(tensor.shape), blob, 0, blob->size()}};
    tensor.computed_from = Format{tensor.dtype};
    if (is_adapters_own(parameter.name)) read_through(*blob);
  }
  base->settle(nullptr);
  return tensors;
}

}  // namespace reloom
