#include "adapters/changes.h"

#include <optional>
#include <set>

#include "adapters/adapted_layouts.h"
#include "adapters/adapter_tensors.h"
#include "adapters/completeness.h"
#include "adapters/other_spellings.h"
#include "adapters/trained_tokens.h"
#include "base/text.h"
#include "layouts/hf.h"
#include "models/modules/moe.h"

namespace reloom {
namespace {

constexpr std::string_view kHowToState =
    "Set peft_version in adapter_config.json to \"0.19.1\" if lora_A runs along each expert's "
    "inputs, or to \"0.19.0\" if along its outputs";

// The length of a tensor along one of its parameters' axes.
int64_t extent(const StoredTensor& tensor, Axis axis) {
  const int stored = tensor.pieces.front().along[axis].axis;
  return stored == Along::kNowhere ? 1 : tensor.shape[static_cast<size_t>(stored)];
}

struct Scaling {
  int64_t rank = 0;
  float scale = 0;
};

class Finder {
 public:
  Finder(const AdapterSettings& settings, const Container& tensors, const Checkpoint& base)
      : settings_(settings), model_(base.model()), tensors_(tensors) {
    for (StoredTensor& tensor : adapted_layout(model_, tensors_)) {
      const auto [place, is_new] = named_.emplace(tensor.name, std::move(tensor));
      if (is_new) in_order_.push_back(&place->second);
    }
  }

  Changes find() && {
    add_parameter_wrappers();
    for (const StoredTensor* tensor : in_order_) {
      if (!tensor->name.ends_with(".weight") || !first_in(*tensor).is_matrix()) continue;
      const std::string module = module_of(tensor->name);
      if (is_stack_of_modules(*tensor)) {
        add_stacks(*tensor, module);
        continue;
      }
      add_embedding(*tensor);
      add_trained_rows(*tensor, module);
      add_peft_layer(*tensor, module, module);
    }
    add_automodel_experts();
    add_replacements();
    require_complete(settings_, model_, in_order_, changes_);
    return std::move(changes_);
  }

 private:
  [[nodiscard]] const Parameter& first_in(const StoredTensor& tensor) const {
    return model_[tensor.pieces.front().parameter];
  }

  // `key` is what the patterns are matched against, and `found` the rank that the tensors have.
  [[nodiscard]] Scaling scaling(const StoredTensor& tensor, const std::string& key,
                                int64_t found) const {
    const bool divided = settings_.divides_expert_rank && first_in(tensor).per_expert;
    return {found,
            scale_of(settings_, key, found, divided ? model_.settings()[kExpertsPerToken] : 1)};
  }

  void add_update(const StoredTensor& tensor, float scale, const Factor& rows,
                  const Factor& columns, const std::optional<Magnitudes>& magnitudes = {}) {
    std::map<size_t, std::vector<Piece>> by_parameter;
    for (const Piece& piece : tensor.pieces) by_parameter[piece.parameter].push_back(piece);
    for (const auto& [parameter, pieces] : by_parameter) {
      const Range experts = pieces.front().region[kExpert];
      for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
        if (!updated_.emplace(parameter, expert).second) {
          fail("tensor {} changes {}, and so does another", rows.name, first_in(tensor).name);
        }
      }
      Update update{parameter, experts, scale, rows_in(rows, pieces),
                    columns,   0,       false, magnitudes};
      if (update.magnitudes && !update.magnitudes->of_columns) {
        update.magnitudes->lengths = rows_in(update.magnitudes->lengths, pieces);
      }
      changes_.updates.push_back(std::move(update));
    }
  }

  // PEFT wraps a module once for each of its target_parameters, so the first lies innermost, and
  // only the depth tells them apart.
  void add_parameter_wrappers() {
    std::map<std::string, std::vector<const StoredTensor*>> by_module;
    for (const StoredTensor* tensor : in_order_) {
      if (!settings_.targets.has_parameter(tensor->name)) continue;
      if (!first_in(*tensor).is_matrix()) {
        fail("target_parameters includes {}, which is no matrix; that is not supported",
             tensor->name);
      }
      by_module[module_of(tensor->name)].push_back(tensor);
    }
    for (const auto& [module, tensors] : by_module) {
      std::string wrapper = module;
      size_t found = 0;
      for (size_t left = tensors.size(); left > 0; --left) {
        const StoredTensor& tensor = *tensors[left - 1];
        found += add_peft_layer(tensor, wrapper, tensor.name) ? 1 : 0;
        wrapper += kLayerWrapper;
      }
      if (found != 0 && found != tensors.size()) {
        fail("{} has {} target_parameters, but tensors for {}; the adapter is incomplete", module,
             tensors.size(), found);
      }
    }
  }

  [[nodiscard]] bool a_runs_along_inputs(const StoredTensor& tensor) const {
    if (tensor.shape.size() == 2) return true;
    const bool inputs_first = tensor.pieces.front().transposed();
    if (tensor.shape[0] == 1) return !inputs_first;  // PEFT takes a lone expert for a plain matrix.
    const ExpertRule rule = settings_.expert_rule;
    if (rule == ExpertRule::kUnknown || (rule == ExpertRule::kUnversioned && !inputs_first)) {
      fail("no released peft_version says which way round the factors for {} are. {}", tensor.name,
           kHowToState);
    }
    return rule == ExpertRule::kInputs || (rule != ExpertRule::kOutputs && inputs_first);
  }

  bool add_peft_layer(const StoredTensor& tensor, const std::string& layer,
                      const std::string& key) {
    const auto [a, b] = tensors_.take_pair(layer + ".lora_A.weight", layer + ".lora_B.weight");
    if (a == nullptr) return false;
    const int64_t experts = extent(tensor, kExpert);
    const Dims& shape = a->second.shape;
    const auto [rank, scale] = scaling(tensor, key, shape.empty() ? 0 : shape[0] / experts);
    const bool usual = a_runs_along_inputs(tensor);
    const std::string advice =
        experts == 1
            ? ""
            : fmt::format(". If it was, its factors are the other way round. {}", kHowToState);
    const auto [flat_a, flat_b] =
        tensor.declared ? flattened_factors({a, b}, *tensor.declared) : std::pair(*a, *b);
    const Factor from_a = view_factor(flat_a, Packing::kLoraA, experts,
                                      extent(tensor, usual ? kColumn : kRow), rank, advice);
    const bool grouped = experts > 1 && settings_.is_grouped_by_expert(key, model_.model_type());
    const Factor from_b =
        view_factor(flat_b, grouped ? Packing::kGroupedB : Packing::kLoraB, experts,
                    extent(tensor, usual ? kRow : kColumn), rank, advice);
    if (tensor.shape.size() > 2) refuse_dora_on_fused(settings_, key);
    add_update(tensor, scale, usual ? from_b : from_a, usual ? from_a : from_b,
               take_magnitudes(tensors_, settings_, layer, extent(tensor, kRow), false));

    const auto bias = named_.find(layer + ".bias");
    if (bias == named_.end()) return true;
    if (const auto* values = tensors_.take(layer + ".lora_B.bias")) {
      add_update(bias->second, scale,
                 view_factor(*values, Packing::kVector, 1, extent(tensor, kRow), 1), just_one());
    } else if (settings_.has_bias && key == layer) {
      fail("missing tensor {}.lora_B.bias; the adapter is incomplete", layer);
    }
    return true;
  }

  void add_embedding(const StoredTensor& tensor) {
    const std::string layer = module_of(tensor.name);
    const auto [a, b] =
        tensors_.take_pair(layer + ".lora_embedding_A", layer + ".lora_embedding_B");
    if (a == nullptr) return;
    const Dims& shape = a->second.shape;
    const auto [rank, scale] = scaling(tensor, layer, shape.empty() ? 0 : shape[0]);
    add_update(tensor, scale, view_factor(*a, Packing::kLoraA, 1, extent(tensor, kRow), rank),
               view_factor(*b, Packing::kLoraB, 1, extent(tensor, kColumn), rank),
               take_magnitudes(tensors_, settings_, layer, extent(tensor, kColumn), true));
  }

  void add_trained_rows(const StoredTensor& tensor, const std::string& module) {
    const Use use = first_in(tensor).use;
    if (use != Use::kEmbedding && use != Use::kHead) return;
    if (const auto* entry = tensors_.take(fmt::format("{}{}", module, kTokensEnding))) {
      changes_.trained_rows.push_back(
          view_trained_rows(settings_, module, *entry, model_, tensor.pieces.front().parameter));
    }
  }

  void add_stacks(const StoredTensor& tensor, const std::string& module) {
    const auto factors = tensors_.take_pair(module + ".lora_A.weight", module + ".lora_B.weight");
    if (factors.first == nullptr) return;
    refuse_dora_on_fused(settings_, module);
    const auto [rows, columns] = view_stacks(factors, extent(tensor, kExpert), extent(tensor, kRow),
                                             extent(tensor, kColumn));
    add_update(tensor, scaling(tensor, module, rows.rank).scale, rows, columns);
  }

  // Automodel saves its own tensors for the families that it has no PEFT form for.
  void add_automodel_experts() {
    for (const StoredTensor& tensor : hf_layout(model_, {ExpertForm::kAutomodel})) {
      if (!first_in(tensor).is_expert_matrix()) continue;
      const bool is_down = first_in(tensor).local_name() == "experts.down";
      const std::string stem =
          module_of(tensor.name) + (is_down ? ".lora_down" : ".lora_gate_and_up");
      const auto [a, b] = tensors_.take_pair(stem + "_A", stem + "_B");
      if (a == nullptr) continue;
      const Dims& shape = a->second.shape;
      const auto [rank, scale] = scaling(tensor, tensor.name, shape.empty() ? 0 : shape.back());
      refuse_dora_on_fused(settings_, tensor.name);
      const int64_t experts = extent(tensor, kExpert);
      add_update(tensor, scale,
                 view_factor(*b, Packing::kStackedB, experts, extent(tensor, kRow), rank),
                 view_factor(*a, Packing::kStackedA, experts, extent(tensor, kColumn), rank));
    }
  }

  void add_replacements() {
    std::vector<std::string> unknown;
    for (const auto& [name, entry] : tensors_.left()) {
      const auto found = named_.find(without_layer_wrappers(name));
      if (found == named_.end()) {
        unknown.push_back(entry->first);
        continue;
      }
      const Dims shape = found->second.declared.value_or(found->second.shape);
      // A saved module brings its buffers, which may be integers.
      if (first_in(found->second).use != Use::kIndices || entry->second.shape != shape) {
        require_shape(*entry, shape, ", with a vocabulary of the same size");
      }
      StoredTensor place = found->second;
      place.name = name + " (adapter)";
      changes_.replacements.push_back({std::move(place), entry->second, name != found->first});
    }
    if (unknown.empty()) return;
    fail("the model has no place for {}. Check that the adapter was trained on this model",
         list_some(unknown));
  }

  const AdapterSettings& settings_;
  const Model& model_;
  AdapterTensors tensors_;
  std::map<std::string, StoredTensor> named_;
  std::vector<const StoredTensor*> in_order_;
  std::set<std::pair<size_t, int64_t>> updated_;
  Changes changes_;
};

}  // namespace

Changes find_changes(const AdapterSettings& settings, const Container& tensors,
                     const Checkpoint& base) {
  if (settings.fan_in_fan_out) {
    fail("the config has fan_in_fan_out, which is for another model's Conv1D. {}", kMergeWithPeft);
  }
  return Finder(settings, tensors, base).find();
}

}  // namespace reloom
