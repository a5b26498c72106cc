#include "layouts/expert_orientation.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "layouts/hf.h"
#include "models/modules/moe.h"

namespace reloom {
namespace {

bool has_two_orientations(const Model& model) {
  const Family& family = *model.settings().family;
  const ExpertRows* saved = family.find(ExpertForm::kSaved);
  const ExpertRows* held = family.find(ExpertForm::kInMemory);
  return saved != nullptr && held != nullptr &&
         saved->places.front().names == held->places.front().names &&
         saved->places.front().transposed != held->places.front().transposed;
}

}  // namespace

ShapeOf shapes_in(const Container& container) {
  return [&container](std::string_view name) {
    const auto found = container.find(name);
    return found == container.end() ? nullptr : &found->second.shape;
  };
}

void orient_stored_experts(const Model& model, const ShapeOf& shape_of, Layout& layout) {
  if (!has_two_orientations(model)) return;
  std::map<size_t, StoredTensor> held;  // By their first parameter.
  for (StoredTensor& tensor : hf_layout(model, {ExpertForm::kInMemory})) {
    const size_t first = tensor.pieces.front().parameter;
    if (model[first].is_expert_matrix()) held[first] = std::move(tensor);
  }
  std::map<int, std::vector<StoredTensor*>> layers;
  for (StoredTensor& tensor : layout) {
    const size_t first = tensor.pieces.front().parameter;
    if (!held.contains(first) || shape_of(tensor.name) == nullptr) continue;
    const std::string_view name = held[first].name;
    if (tensor.name.ends_with(name.substr(name.rfind('.')))) {
      layers[model[first].layer].push_back(&tensor);
    }
  }
  const auto twin = [&](const StoredTensor* tensor) -> StoredTensor& {
    return held.at(tensor->pieces.front().parameter);
  };
  const auto fits_released = [&](const StoredTensor* tensor) {
    return *shape_of(tensor->name) == tensor->shape;
  };
  const auto fits_held = [&](const StoredTensor* tensor) {
    return *shape_of(tensor->name) == twin(tensor).shape;
  };
  for (const auto& [layer, tensors] : layers) {
    if (!std::ranges::all_of(tensors, fits_held)) continue;
    if (std::ranges::all_of(tensors, fits_released)) {
      fail(
          "tensor {} is square, and only the layer's other tensor of experts, which is missing, "
          "could show whether it is [in, out] or [out, in]",
          tensors.front()->name);
    }
    for (StoredTensor* tensor : tensors) {
      StoredTensor& turned = twin(tensor);
      tensor->shape = turned.shape;
      tensor->pieces = turned.pieces;
    }
  }
}

ExpertForm form_for_transformers(const Model& model) {
  const Settings& s = model.settings();
  const bool square = s[kHidden] == s[kExpertWidth] || s[kHidden] == 2 * s[kExpertWidth];
  return square && has_two_orientations(model) ? ExpertForm::kInMemory : ExpertForm::kSaved;
}

}  // namespace reloom
