#include "adapters/adapted_layouts.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>

#include "adapters/targets.h"
#include "layouts/hf.h"

namespace reloom {
namespace {

constexpr std::string_view kTextRoot = "model.";
constexpr std::string_view kRootBesideTowers = "model.language_model.";

using ModuleNames = std::set<std::string, std::less<>>;

ModuleNames adapted_modules(const AdapterTensors& tensors) {
  ModuleNames modules;
  for (const auto& [name, entry] : tensors.left()) {
    const std::string plain = without_layer_wrappers(name);
    const size_t factor = plain.find(".lora_");
    modules.insert(factor == std::string::npos ? module_of(plain) : plain.substr(0, factor));
  }
  return modules;
}

size_t count_adapted(const Layout& layout, const ModuleNames& modules) {
  ModuleNames found;
  for (const StoredTensor& tensor : layout) {
    if (modules.contains(module_of(tensor.name))) found.insert(module_of(tensor.name));
  }
  return found.size();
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

}  // namespace

// transformers 5 trains the form that it holds in memory. Version 4 and the makers' own code train
// the saved one, with a module for each expert where the family has such names.
std::vector<Layout> adapted_layouts(const Model& model, const AdapterTensors& tensors) {
  const ModuleNames modules = adapted_modules(tensors);
  std::vector<Layout> layouts = {hf_layout(model, {ExpertForm::kInMemory, {}, false}),
                                 hf_layout(model)};
  Layout moved = under_other_root(model, layouts[0]);
  if (count_adapted(moved, modules) > count_adapted(layouts[0], modules)) {
    layouts = {std::move(moved), under_other_root(model, layouts[1])};
  }
  const bool as_saved = count_adapted(layouts[1], modules) > count_adapted(layouts[0], modules);
  std::erase_if(layouts[as_saved ? 0 : 1], [&](const StoredTensor& tensor) {
    const Parameter& parameter = model[tensor.pieces.front().parameter];
    return !parameter.per_expert && parameter.use != Use::kRouter;
  });
  return layouts;
}

}  // namespace reloom
