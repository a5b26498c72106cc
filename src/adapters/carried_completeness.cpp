#include "adapters/carried_completeness.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "adapters/completeness.h"
#include "base/json.h"
#include "models/carried.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

bool is_of_one_expert(const std::string& name) {
  const auto layer = split_at_layer(name);
  const auto inner = layer ? split_at_layer(layer->rest) : std::nullopt;
  return inner && inner->list.ends_with("experts.");
}

// Multi-token prediction may be numbered on from the layers that transformers builds.
int64_t loaded_layers(const Json& config) {
  const Json& settings = text_config(config);
  const Json* layers = find_value(settings, "num_hidden_layers");
  const bool predicts = std::ranges::any_of(settings.items(), [](const auto& item) {
    return item.key().find("nextn") != std::string::npos ||
           item.key().find("mtp") != std::string::npos;
  });
  return predicts && layers != nullptr && layers->is_number_integer() ? layers->get<int64_t>()
                                                                      : INT64_MAX;
}

}  // namespace

void require_complete(const Targets& targets, const Checkpoint& base, const LiveNames& names,
                      const std::set<std::string>& changed, const Changes& changes) {
  std::set<size_t> reached;
  for (const Update& update : changes.updates) reached.insert(update.parameter);
  for (const Replacement& replacement : changes.replacements) {
    if (replacement.frozen) continue;
    for (const Piece& piece : replacement.place.pieces) reached.insert(piece.parameter);
  }
  std::map<std::string, std::string> lists;  // The adapter's spelling of each.
  std::set<std::string> fused_endings;
  std::set<std::string> stack_endings;
  for (const std::string& name : changed) {
    const auto layer = split_at_layer(name);
    if (!layer) continue;
    lists.emplace(names.plain(std::string(layer->list)), layer->list);
    if (targets.has_parameter(name)) fused_endings.emplace(layer->rest);
    if (!names.find_stack(name)) continue;
    for (const std::string_view matrix : {".w1", ".w2", ".w3"}) {
      stack_endings.insert(module_of(std::string(layer->rest)).append(matrix));
    }
  }
  const bool has_single_experts = std::ranges::any_of(changed, is_of_one_expert);
  const int64_t depth = loaded_layers(*base.config);

  Omissions omitted;
  std::set<std::string> layers;
  for (size_t index = 0; const Parameter& parameter : base.model().parameters()) {
    const bool is_reached = reached.contains(index++);
    std::string name = parameter.name;
    if (const auto layer = split_at_layer(parameter.name)) {
      const auto list = lists.find(names.plain(std::string(layer->list)));
      if (list == lists.end() || layer->number >= depth) continue;
      name = *layers.insert(fmt::format("{}{}", list->second, layer->number)).first;
      name += layer->rest;
    } else if (targets.is_pattern() || std::ranges::count(names.plain(name), '.') != 1) {
      continue;
    }
    if (is_reached || !name.ends_with(".weight")) continue;
    if (is_of_one_expert(name) && !has_single_experts) continue;
    if (targets.saves_module(module_of(name))) {
      omitted.saved.push_back(name);
    } else if (parameter.shape.size() >= 2 && targets.has_module({module_of(name)})) {
      omitted.modules.push_back(module_of(name));
    }
  }
  for (const std::string& layer : layers) {
    for (const std::string& ending : fused_endings) {
      const std::string name = layer + ending;
      if (!changed.contains(name) && targets.has_parameter(name) && names.find(name)) {
        omitted.parameters.push_back(name);
      }
    }
    for (const std::string& ending : stack_endings) {
      const std::string name = layer + ending;
      if (!changed.contains(name) && targets.has_module({name, true}) && names.find_stack(name)) {
        omitted.modules.push_back(name);
      }
    }
  }
  omitted.refuse_any();
}

}  // namespace reloom
