#include "open/borrowing.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"

namespace reloom {
namespace {

constexpr std::string_view kBorrowed = " (restored)";

void borrow_tensor(StoredTensor tensor, const Checkpoint& base, bool decode, Layout& layout,
                   Container& container) {
  const std::vector<std::string> keys = tensor.keys();
  tensor.name += kBorrowed;  // A deeper model has a layer of its own by that name.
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

// The tensors must say so too: a trainer's save is plain, though its config may be the base's.
bool is_quantized_like(const Checkpoint& checkpoint, const Checkpoint& base) {
  const auto settings_of = [](const Checkpoint& each) {
    return each.config->value("quantization_config", Json());
  };
  const auto has_codec = [](const StoredTensor& tensor) { return tensor.codec != nullptr; };
  // The scales of its activations would stay behind.
  return settings_of(checkpoint) == settings_of(base) && base.calibration.empty() &&
         std::ranges::any_of(checkpoint.source->layout(), has_codec);
}

size_t counterpart(const Parameter& parameter, const Model& theirs, const Model& model) {
  const std::optional<size_t> found =
      parameter.is_mtp()
          ? model.find(parameter.layer + model.layers() - theirs.layers(), parameter.local_name())
          : model.find(parameter.name);
  if (!found) fail("it has {}, for which the checkpoint's config has no place", parameter.name);
  if (model[*found].size != parameter.size) fail("{} has another size there", parameter.name);
  return *found;
}

}  // namespace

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

Layout lent_by(const Checkpoint& base, const Model& model,
               const std::function<bool(const Parameter&)>& wanted) {
  const Model& theirs = base.model();
  Layout lent;
  for (const StoredTensor& tensor : base.source->layout()) {
    const size_t first = tensor.pieces.front().parameter;
    if (first == Piece::kPadding || !wanted(theirs[first])) continue;
    for (Piece& piece : lent.emplace_back(tensor).pieces) {
      piece.parameter = counterpart(theirs[piece.parameter], theirs, model);
    }
  }
  return lent;
}

bool is_borrowed(const StoredTensor& tensor) { return tensor.name.ends_with(kBorrowed); }

void complete_from(const Checkpoint& base, Layout lent, std::shared_ptr<const Model> model,
                   Checkpoint& checkpoint) {
  Layout layout = relabelled(*checkpoint.source, *model);
  Container container = checkpoint.source->container();
  const bool decode = !is_quantized_like(checkpoint, base);
  for (StoredTensor& tensor : lent)
    borrow_tensor(std::move(tensor), base, decode, layout, container);
  checkpoint.source =
      std::make_shared<Source>(std::move(model), std::move(layout), std::move(container));
  checkpoint.inputs.insert(checkpoint.inputs.end(), base.inputs.begin(), base.inputs.end());
}

}  // namespace reloom
