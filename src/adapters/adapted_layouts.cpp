#include "adapters/adapted_layouts.h"

#include <string>
#include <string_view>
#include <utility>

#include "adapters/other_spellings.h"
#include "adapters/targets.h"
#include "layouts/hf.h"

namespace reloom {
namespace {

constexpr std::string_view kTextRoot = "model.";
constexpr std::string_view kRootBesideTowers = "model.language_model.";

ModuleNames adapted_modules(const AdapterTensors& tensors) {
  ModuleNames modules;
  for (const auto& [name, entry] : tensors.left()) modules.insert(adapted_module(name));
  return modules;
}

ModuleNames unplaced_in(const Layout& layout, ModuleNames modules) {
  for (const StoredTensor& tensor : layout) modules.erase(module_of(tensor.name));
  return modules;
}

// transformers 5 trains the form that it holds in memory. Version 4 and the makers' own code train
// the saved one, with a module for each expert where the family has such names.
Layout either_form(const Model& model, Layout held, Layout saved, const ModuleNames& modules) {
  const bool as_saved = unplaced_in(saved, modules).size() < unplaced_in(held, modules).size();
  Layout both = held;
  both.insert(both.end(), saved.begin(), saved.end());
  const Layout others = other_spellings(model, both, unplaced_in(both, modules));
  std::erase_if(as_saved ? held : saved, [&](const StoredTensor& tensor) {
    const Parameter& parameter = model[tensor.pieces.front().parameter];
    return !parameter.per_expert && parameter.use != Use::kRouter;
  });
  held.insert(held.end(), saved.begin(), saved.end());
  held.insert(held.end(), others.begin(), others.end());
  return held;
}

// A multimodal checkpoint's language model may be trained alone, and a text model within another.
Layout under_other_root(const Model& model, Layout layout) {
  std::erase_if(layout, [&](const StoredTensor& tensor) {
    return !model[tensor.pieces.front().parameter].is_text();
  });
  for (StoredTensor& tensor : layout) {
    if (tensor.name.starts_with(kRootBesideTowers)) {
      tensor.name.replace(0, kRootBesideTowers.size(), kTextRoot);
    } else if (tensor.name.starts_with(kTextRoot)) {
      tensor.name.replace(0, kTextRoot.size(), kRootBesideTowers);
    }
  }
  return layout;
}

// As AutoModel holds it.
Layout without_root(const Model& /*model*/, Layout layout) {
  std::erase_if(layout,
                [](const StoredTensor& tensor) { return !tensor.name.starts_with(kTextRoot); });
  for (StoredTensor& tensor : layout) tensor.name.erase(0, kTextRoot.size());
  return layout;
}

// As a trainer's own module around it does.
Layout under_second_root(const Model& /*model*/, Layout layout) {
  for (StoredTensor& tensor : layout) tensor.name.insert(0, kTextRoot);
  return layout;
}

}  // namespace

Layout adapted_layout(const Model& model, const AdapterTensors& tensors) {
  const ModuleNames modules = adapted_modules(tensors);
  const Layout held = hf_layout(model, {ExpertForm::kInMemory, {}, false});
  const Layout saved = hf_layout(model);
  Layout best = either_form(model, held, saved, modules);
  size_t fewest = unplaced_in(best, modules).size();
  for (const auto move : {under_other_root, without_root, under_second_root}) {
    if (fewest == 0) break;
    Layout moved = either_form(model, move(model, held), move(model, saved), modules);
    if (const size_t left = unplaced_in(moved, modules).size(); left < fewest) {
      fewest = left;
      best = std::move(moved);
    }
  }
  return best;
}

}  // namespace reloom
