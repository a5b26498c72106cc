#include "adapters/carried_changes.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/carried_completeness.h"
#include "adapters/completeness.h"
#include "adapters/orientation.h"
#include "adapters/trained_tokens.h"
#include "base/json.h"
#include "base/text.h"
#include "source/flat.h"

namespace reloom {
namespace {

using Entry = AdapterTensors::Entry;

// The order in which transformers' experts hold their parameters, and so PEFT wraps them.
constexpr auto kWrappingOrder =
    std::to_array<std::string_view>({"gate_up_proj", "gate_proj", "up_proj", "down_proj"});

int64_t first_extent(const Entry& entry) {
  return entry.second.shape.empty() ? 0 : entry.second.shape[0];
}

class CarriedFinder {
 public:
  CarriedFinder(const AdapterSettings& settings, const Container& tensors, const Checkpoint& base)
      : settings_(settings), base_(base), names_(base.model()), tensors_(tensors) {}

  Changes find() && {
    // The wrappers of each module, the outermost first.
    std::map<std::string, std::set<std::string>> layers;
    for (const auto& [name, entry] : tensors_.left()) {
      if (name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight")) {
        const std::string layer = module_of(module_of(name));
        layers[without_layer_wrappers(layer)].insert(layer);
      } else if (name.ends_with(".lora_embedding_A") || name.ends_with(".lora_embedding_B")) {
        add_embedding(module_of(name));
      } else if (name.ends_with(kTokensEnding)) {
        add_trained_rows(name);
      }
    }
    for (const auto& [module, wrappers] : layers) {
      if (!add_stacks(module) && !add_listed_expert(module)) take_products(module, wrappers);
    }
    for (const LoraProduct& product : products_) add_product(product);
    add_replacements();
    require_listed_experts();
    require_complete(settings_.targets, base_, names_, changed_names_, changes_);
    return std::move(changes_);
  }

 private:
  [[nodiscard]] bool is_quantized(size_t parameter) const {
    return is_opaque(*base_.source, parameter);
  }

  [[noreturn]] static void fail_quantized(const std::string& name) {
    fail(
        "the adapter changes {}, which the base holds as integers or in a quantization that "
        "Reloom does not decode for this model. Merge it into the unquantized model",
        name);
  }

  [[noreturn]] void fail_unplaced(const std::string& name) const {
    const auto quantized = [&](size_t parameter) { return is_quantized(parameter); };
    if (std::ranges::any_of(names_.beside(name), quantized)) fail_quantized(name);
    fail(
        "the model has no place for {}. Check that the adapter was trained on this model. If it "
        "was, transformers renames, splits or ties that tensor as it loads it, in a way that "
        "Reloom does not know for '{}'. {}",
        name, base_.model().model_type(), kMergeWithPeft);
  }

  [[nodiscard]] LiveTensor locate(const std::string& name) const {
    std::optional<LiveTensor> found = names_.find(name);
    if (!found) fail_unplaced(name);
    return std::move(*found);
  }

  // Floats can be codes too, if a scale lies beside them.
  void require_values(const std::string& name, const LiveTensor& target) const {
    for (const Piece& piece : target.place.pieces) {
      const std::string& saved = base_.model()[piece.parameter].name;
      if (is_quantized(piece.parameter) || base_.model().find(saved + "_scale") ||
          base_.model().find(saved + "_scale_inv")) {
        fail_quantized(name);
      }
    }
  }

  void add_update(const std::string& name, Update update) {
    for (int64_t expert = update.experts.begin; expert < update.experts.end(); ++expert) {
      if (updated_.emplace(update.parameter, expert).second) continue;
      fail("tensor {} changes {}, and so does another", update.rows.name,
           base_.model()[update.parameter].name);
    }
    changed_names_.insert(name);
    changes_.updates.push_back(std::move(update));
  }

  void add_embedding(const std::string& layer) {
    const auto [a, b] =
        tensors_.take_pair(layer + ".lora_embedding_A", layer + ".lora_embedding_B");
    if (a == nullptr) return;
    const std::string module = without_layer_wrappers(layer);
    const std::string name = module + ".weight";
    const LiveTensor target = locate(name);
    require_values(name, target);
    if (target.shape.size() != 2) fail("{} is no matrix, so it cannot be an embedding", name);
    const int64_t rank = first_extent(*a);
    const float scale = scale_of(settings_, module, rank);
    add_update(name, {target.place.pieces[0].parameter,
                      {},
                      scale,
                      view_factor(*a, Packing::kLoraA, 1, target.shape[0], rank),
                      view_factor(*b, Packing::kLoraB, 1, target.shape[1], rank),
                      0,
                      false,
                      take_magnitudes(tensors_, settings_, layer, target.shape[1], true)});
  }

  void add_trained_rows(const std::string& own_name) {
    const std::string module = adapted_module(own_name);
    const std::string name = module + ".weight";
    const LiveTensor target = locate(name);
    require_values(name, target);
    changed_names_.insert(name);
    changes_.trained_rows.push_back(view_trained_rows(settings_, module, *tensors_.take(own_name),
                                                      base_.model(),
                                                      target.place.pieces[0].parameter));
  }

  // Tinker's w1, w2 or w3, for experts that are saved one by one.
  bool add_stacks(const std::string& module) {
    const std::optional<LiveTensor> target = names_.find_stack(module);
    if (!target) return false;
    require_values(module, *target);
    const Dims& shape = target->shape;
    const auto factors = tensors_.take_pair(module + ".lora_A.weight", module + ".lora_B.weight");
    if (factors.first == nullptr) fail_unplaced(module);
    refuse_dora_on_fused(settings_, module);
    const auto [rows, columns] = view_stacks(factors, shape[0], shape[1], shape[2]);
    const float scale = scale_of(settings_, module, rows.rank);
    for (const Piece& piece : target->place.pieces) {
      add_update(module, {piece.parameter, piece.region[kExpert], scale, rows, columns,
                          piece.origin[kExpert]});
    }
    return true;
  }

  // Unsloth's linear layer for one of GPT-OSS's experts, which are saved as [expert, in, out].
  bool add_listed_expert(const std::string& module) {
    const std::string list = module_of(module);
    const std::optional<int64_t> expert = parse_count(module.substr(module.rfind('.') + 1));
    if (!expert || !list.ends_with("_projs") || base_.model().model_type() != "gpt_oss")
      return false;
    const std::string name = list.substr(0, list.size() - 1);
    const LiveTensor target = locate(name);
    require_values(name, target);
    const Piece& piece = target.place.pieces[0];
    const auto [a, b] = tensors_.take_pair(module + ".lora_A.weight", module + ".lora_B.weight");
    if (a == nullptr || target.shape.size() != 3 || *expert >= piece.region[kExpert].size ||
        piece.region[kExpert].size != target.shape[0] || settings_.has_magnitudes) {
      fail_unplaced(module);
    }
    has_lists_ = true;
    const int64_t rank = first_extent(*a);
    add_update(name, {piece.parameter,
                      {*expert, 1},
                      scale_of(settings_, module, rank),
                      view_factor(*a, Packing::kLoraA, 1, target.shape[1], rank),
                      view_factor(*b, Packing::kLoraB, 1, target.shape[2], rank)});
    return true;
  }

  // In every layer, and of both lists.
  void require_listed_experts() const {
    if (!has_lists_) return;
    Omissions omitted;
    for (size_t index = 0; const Parameter& parameter : base_.model().parameters()) {
      for (int64_t expert = 0;
           expert < parameter.size[kExpert] && parameter.name.ends_with("_proj"); ++expert) {
        std::string module = fmt::format("{}s.{}", parameter.name, expert);
        if (!updated_.contains({index, expert}) && settings_.targets.has_module({module, true})) {
          omitted.modules.push_back(std::move(module));
        }
      }
      ++index;
    }
    omitted.refuse_any();
  }

  // Those of the module that target_parameters names, the outermost first. PEFT wraps a module once
  // for each, in the module's own order, and only the depth tells them apart.
  [[nodiscard]] std::vector<std::string> wrapped_parameters(const std::string& module) const {
    std::map<std::ptrdiff_t, std::string, std::greater<>> by_order;
    bool all_known = true;
    for (const std::string& leaf : settings_.targets.parameter_leaves()) {
      const std::string name = fmt::format("{}.{}", module, leaf);
      if (!settings_.targets.has_parameter(name) || !names_.find(name)) continue;
      const auto* const place = std::ranges::find(kWrappingOrder, leaf);
      all_known = all_known && place != kWrappingOrder.end();
      if (!all_known && !by_order.empty()) {
        fail(
            "target_parameters has several of {}, and the adapter does not say which factors are "
            "whose. {}",
            module, kMergeWithPeft);
      }
      by_order.emplace(place - kWrappingOrder.begin(), name);
    }
    std::vector<std::string> names;
    names.reserve(by_order.size());
    for (auto& [order, name] : by_order) names.push_back(std::move(name));
    return names;
  }

  void take_products(const std::string& module, const std::set<std::string>& wrappers) {
    const std::vector<std::string> parameters = wrapped_parameters(module);
    if (parameters.empty() && wrappers.size() > 1) fail_unplaced(module + ".*");
    if (!parameters.empty() && parameters.size() != wrappers.size()) {
      fail(
          "{} has {} target_parameters in this model, but tensors for {}; the adapter is "
          "incomplete, or another model's",
          module, parameters.size(), wrappers.size());
    }
    for (size_t depth = 0; const std::string& layer : wrappers) {
      const std::string name = parameters.empty() ? module + ".weight" : parameters[depth++];
      const LoraProduct& product = products_.emplace_back(LoraProduct{
          module, parameters.empty() ? module : name,
          tensors_.take_pair(layer + ".lora_A.weight", layer + ".lora_B.weight"), locate(name)});
      require_values(name, product.target);
      const size_t axes = product.target.shape.size();
      if (axes < 2 || (axes > 3 && !parameters.empty())) {
        fail("the adapter has factors for {}, which is no matrix; that is not supported", name);
      }
      if (parameters.empty()) add_bias(product, layer);
    }
  }

  void add_bias(const LoraProduct& product, const std::string& layer) {
    const Entry* values = tensors_.take(layer + ".lora_B.bias");
    if (values == nullptr) {
      if (settings_.has_bias)
        fail("missing tensor {}.lora_B.bias; the adapter is incomplete", layer);
      return;
    }
    const std::string name = product.module + ".bias";
    const LiveTensor bias = locate(name);
    require_values(name, bias);
    if (bias.shape.size() != 1) fail_unplaced(name);
    add_update(name, {bias.place.pieces[0].parameter,
                      {},
                      scale_of(settings_, product.key, first_extent(*product.factors.first)),
                      view_factor(*values, Packing::kVector, 1, bias.shape[0], 1),
                      just_one()});
  }

  void add_convolution(const LoraProduct& product) {
    const Dims& shape = product.target.shape;
    const int64_t rank = first_extent(*product.factors.first);
    const float scale = scale_of(settings_, product.key, rank);
    const auto [flat_a, flat_b] = flattened_factors(product.factors, shape);
    const int64_t columns = volume(shape) / shape[0];
    add_update(
        product.module + ".weight",
        {.parameter = product.target.place.pieces[0].parameter,
         .experts = {},
         .scale = scale,
         .rows = view_factor(flat_b, Packing::kLoraB, 1, shape[0], rank),
         .columns = view_factor(flat_a, Packing::kLoraA, 1, columns, rank),
         .flat = true,
         .magnitudes = take_magnitudes(tensors_, settings_, product.module, shape[0], false)});
  }

  void add_product(const LoraProduct& product) {
    const Dims& shape = product.target.shape;
    const bool is_module = product.key == product.module;
    if (is_module && shape.size() > 2) return add_convolution(product);
    const auto [a, b] = product.factors;
    const int64_t experts = shape.size() == 3 ? shape[0] : 1;
    const int64_t height = shape[shape.size() - 2];
    const int64_t width = shape.back();
    const int64_t rank = first_extent(*a) / std::max<int64_t>(experts, 1);
    const float scale = scale_of(settings_, product.key, rank);
    const bool usual = a_runs_along_last_axis(product, products_, settings_, *base_.config);
    const Factor from_a = view_factor(*a, Packing::kLoraA, experts, usual ? width : height, rank);
    const bool grouped =
        experts > 1 && settings_.is_grouped_by_expert(product.key, base_.model().model_type());
    const Factor from_b = view_factor(*b, grouped ? Packing::kGroupedB : Packing::kLoraB, experts,
                                      usual ? height : width, rank);
    if (shape.size() > 2) refuse_dora_on_fused(settings_, product.key);
    const std::optional<Magnitudes> magnitudes =
        take_magnitudes(tensors_, settings_, product.module, from_b.length, !usual);
    const Factor& rows = usual ? from_b : from_a;
    for (const Piece& piece : product.target.place.pieces) {
      if (!product.target.is_fused && piece.region[kExpert].size != experts) {
        fail("{} has too many or too small matrices for a merge. {}", product.key, kMergeWithPeft);
      }
      const Dims origin = product.target.is_fused ? piece.origin : Dims::zeros(3);
      add_update(is_module ? product.module + ".weight" : product.key,
                 {piece.parameter, piece.region[kExpert], scale,
                  rows.slice(origin[kRow], piece.region[kRow].size, 1), usual ? from_a : from_b,
                  origin[kExpert], false, magnitudes});
    }
  }

  void add_replacements() {
    std::set<size_t> replaced;
    for (const auto& [wrapped, entry] : tensors_.left()) {
      const std::string name = without_layer_wrappers(wrapped);
      LiveTensor target = locate(name);
      const ContainerTensor& values = entry->second;
      const size_t first = target.place.pieces[0].parameter;
      // A saved module brings its buffers, which may be integers.
      if (values.dtype != reading_dtype(*base_.source, first) || values.shape != target.shape) {
        require_values(name, target);
        require_shape(*entry, target.shape, ", with a vocabulary of the same size");
      }
      if (!replaced.insert(first).second) {
        fail("tensor {} replaces {}, and so does another", entry->first, base_.model()[first].name);
      }
      target.place.name = wrapped + " (adapter)";
      changed_names_.insert(name);
      changes_.replacements.push_back({std::move(target.place), values, wrapped != name});
    }
  }

  const AdapterSettings& settings_;
  const Checkpoint& base_;
  LiveNames names_;
  AdapterTensors tensors_;
  std::vector<LoraProduct> products_;
  std::set<std::pair<size_t, int64_t>> updated_;
  std::set<std::string> changed_names_;
  bool has_lists_ = false;
  Changes changes_;
};

}  // namespace

Changes find_carried_changes(const AdapterSettings& settings, const Container& tensors,
                             const Checkpoint& base) {
  return CarriedFinder(settings, tensors, base).find();
}

}  // namespace reloom
