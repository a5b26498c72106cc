#include "open/borrowing.h"

#include <algorithm>

#include "base/json.h"

namespace reloom {

Layout relabelled(const Source& source, const Model& model) {
  Layout layout = source.layout();
  for (StoredTensor& tensor : layout) {
    for (Piece& piece : tensor.pieces) {
      if (piece.parameter == Piece::kPadding) continue;
      piece.parameter = model.index(source.model()[piece.parameter].name);
    }
  }
  return layout;
}

void borrow_tensor(StoredTensor tensor, const Checkpoint& base, bool decode, Layout& layout,
                   Container& container) {
  const std::vector<std::string> keys = tensor.keys();
  tensor.name += " (restored)";  // A deeper model has a layer of its own by that name.
  for (size_t plane = 0; const std::string& key : tensor.keys()) {
    const auto found = base.source->container().find(keys[plane]);
    if (found == base.source->container().end()) fail("it lacks {}", keys[plane]);
    ContainerTensor& stored = container[key] = found->second;
    // Or one quantized layer would make the whole output a quantized model.
    if (decode && tensor.codec) stored.computed_from = Format{DType::kBF16};
    ++plane;
  }
  layout.push_back(std::move(tensor));
}

bool is_quantized_like(const Checkpoint& checkpoint, const Checkpoint& base) {
  const auto settings_of = [](const Checkpoint& each) {
    return each.config->value("quantization_config", Json());
  };
  const auto has_codec = [](const StoredTensor& tensor) { return tensor.codec != nullptr; };
  return settings_of(checkpoint) == settings_of(base) &&
         std::ranges::any_of(checkpoint.source->layout(), has_codec);
}

}  // namespace reloom
