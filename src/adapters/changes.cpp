#include "adapters/changes.h"

#include <cmath>
#include <limits>
#include <set>

#include "adapters/completeness.h"
#include "base/text.h"
#include "layouts/hf.h"
#include "models/modules/moe.h"

namespace reloom {
namespace {

using Entry = Container::value_type;

// PEFT's wrapper around the model, and a LoRA layer's around its module.
constexpr std::string_view kModelWrapper = "base_model.model.";
constexpr std::string_view kLayerWrapper = ".base_layer";
constexpr std::string_view kHowToState =
    "Set peft_version in adapter_config.json to \"0.19.1\" if lora_A runs along each expert's "
    "inputs, or to \"0.19.0\" if along its outputs";

std::string without_layer_wrappers(std::string name) {
  for (size_t at = 0; (at = name.find(kLayerWrapper, at)) != std::string::npos;) {
    name.erase(at, kLayerWrapper.size());
  }
  return name;
}

// The length of a tensor along one of its parameters' axes.
int64_t extent(const StoredTensor& tensor, Axis axis) {
  const int stored = tensor.pieces.front().along[axis].axis;
  return stored == Along::kNowhere ? 1 : tensor.shape[static_cast<size_t>(stored)];
}

// The orders in which a factor's axes are saved.
enum class Packing : std::uint8_t {
  kLoraA,     // [expert * rank, index]
  kLoraB,     // [index, rank * expert]
  kStackedA,  // [expert, index, rank]
  kStackedB,  // [expert, rank, index]
  kVector,    // [index]
};

void require_shape(const Entry& entry, const Dims& shape, std::string_view advice) {
  const auto& [name, tensor] = entry;
  if (!is_weight_dtype(tensor.dtype)) {
    fail("tensor {} is {}, but an adapter must be bf16, f16 or f32", name, name_of(tensor.dtype));
  }
  if (tensor.shape == shape) return;
  fail(
      "tensor {} has shape {}, but the model and the adapter's config imply {}. Check that the "
      "adapter was trained on this model{}",
      name, to_string(tensor.shape), to_string(shape), advice);
}

Factor view(const Entry& entry, Packing packing, int64_t experts, int64_t length, int64_t rank,
            std::string_view advice = {}) {
  const int64_t joined = checked_mul(experts, rank);
  const int64_t each = checked_mul(length, rank);
  const auto with = [&](const Dims& shape, int64_t by_expert, int64_t by_index, int64_t by_rank) {
    require_shape(entry, shape, advice);
    const Chunk& chunk = entry.second.chunks.front();
    return Factor{entry.first, chunk.blob, entry.second.dtype, chunk.offset, experts,
                  length,      rank,       by_expert,          by_index,     by_rank};
  };
  if (packing == Packing::kLoraA) return with({joined, length}, each, 1, length);
  if (packing == Packing::kLoraB) return with({length, joined}, 1, joined, experts);
  if (packing == Packing::kStackedA) return with({experts, length, rank}, each, rank, 1);
  if (packing == Packing::kStackedB) return with({experts, rank, length}, each, 1, length);
  return with({length}, 0, 1, 0);
}

// Makes a vector an update of rank 1.
Factor just_one() {
  static constexpr float kOne = 1;
  return {"one", memory_blob("one", std::as_bytes(std::span(&kOne, 1)), {}), DType::kF32, 0, 1, 1,
          1};
}

struct Scaling {
  int64_t rank = 0;
  float scale = 0;
};

class Finder {
 public:
  Finder(const AdapterSettings& settings, const Container& tensors, const Checkpoint& base)
      : settings_(settings), model_(base.model()) {
    for (const Entry& entry : tensors) {
      const std::string& name = entry.first;
      if (volume(entry.second.shape) == 0) {
        fail(
            "tensor {} has no values. ZeRO-3 saves such placeholders unless its parameters are "
            "gathered first; save the adapter again",
            name);
      }
      const size_t start = name.starts_with(kModelWrapper) ? kModelWrapper.size() : 0;
      if (!unused_.emplace(name.substr(start), &entry).second) fail("{} is there twice", name);
    }
    // transformers 5 trains the form that it holds in memory, and 4 trained the saved one.
    for (const HfOptions& form : {HfOptions{ExpertForm::kInMemory, {}, false}, HfOptions()}) {
      for (const StoredTensor& tensor : hf_layout(model_, form)) {
        const auto [place, is_new] = named_.emplace(tensor.name, tensor);
        if (is_new) in_order_.push_back(&place->second);
      }
    }
  }

  Changes find() && {
    add_parameter_wrappers();
    for (const StoredTensor* tensor : in_order_) {
      if (!tensor->name.ends_with(".weight") || !first_in(*tensor).is_matrix()) continue;
      if (tensor->pieces.front().parameter == model_.embedding()) add_embedding(*tensor);
      add_peft_layer(*tensor, module_of(tensor->name), module_of(tensor->name));
    }
    add_automodel_experts();
    add_replacements();
    require_complete(settings_.targets, model_, in_order_, changes_);
    return std::move(changes_);
  }

 private:
  [[nodiscard]] const Parameter& first_in(const StoredTensor& tensor) const {
    return model_[tensor.pieces.front().parameter];
  }

  const Entry* take(const std::string& name) {
    const auto node = unused_.extract(name);
    return node ? node.mapped() : nullptr;
  }

  // Both, or neither.
  std::pair<const Entry*, const Entry*> take_pair(const std::string& a, const std::string& b) {
    const std::pair pair{take(a), take(b)};
    if ((pair.first == nullptr) != (pair.second == nullptr)) {
      fail("missing tensor {}; the adapter is incomplete", pair.first == nullptr ? a : b);
    }
    return pair;
  }

  // `key` is what the patterns are matched against, and `found` the rank that the tensors have.
  [[nodiscard]] Scaling scaling(const StoredTensor& tensor, const std::string& key,
                                int64_t found) const {
    std::vector<double> ranks = settings_.ranks(key);
    if (settings_.divides_expert_rank && first_in(tensor).per_expert) {
      for (double& rank : ranks) {
        rank = std::floor(rank / static_cast<double>(model_.settings()[kExpertsPerToken]));
      }
    }
    const auto rank = static_cast<double>(found);
    if (found < 1 || std::ranges::count(ranks, rank) == 0) {
      fail(
          "the tensors for {} have rank {} but the config gives {}, so the scale that they were "
          "trained with is unknown. Check that the adapter is this model's, then state it in "
          "rank_pattern and alpha_pattern",
          key, found, ranks.front());
    }
    // PEFT takes the first pattern that matches, but sorts the patterns when it saves them.
    const std::vector<double> alphas = settings_.alphas(key);
    if (alphas.size() > 1) {
      fail("alpha_pattern gives {} both {} and {}; keep the pattern that came first in training",
           key, alphas[0], alphas[1]);
    }
    const double scale = alphas[0] / (settings_.rank_stabilized ? std::sqrt(rank) : rank);
    if (std::abs(scale) > std::numeric_limits<float>::max())
      fail("the alpha of {} is too large", key);
    if (static_cast<float>(scale) == 0) {
      fail(
          "the alpha of {} is {}, so its factors would change nothing. Set lora_alpha and "
          "alpha_pattern in adapter_config.json to what training used",
          key, alphas[0]);
    }
    return {found, static_cast<float>(scale)};
  }

  void add_update(const StoredTensor& tensor, float scale, const Factor& rows,
                  const Factor& columns) {
    for (const Piece& piece : tensor.pieces) {
      const Range experts = piece.region[kExpert];
      for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
        if (!updated_.emplace(piece.parameter, expert).second) {
          fail("tensor {} changes {}, and so does another", rows.name, first_in(tensor).name);
        }
      }
      const Along along = piece.along[kRow];
      const int64_t first = piece.origin[static_cast<size_t>(along.axis)];
      changes_.updates.push_back({piece.parameter, experts, scale,
                                  rows.slice(first, piece.region[kRow].size, along.step), columns});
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
    const auto [a, b] = take_pair(layer + ".lora_A.weight", layer + ".lora_B.weight");
    if (a == nullptr) return false;
    const int64_t experts = extent(tensor, kExpert);
    const Dims& shape = a->second.shape;
    const auto [rank, scale] = scaling(tensor, key, shape.empty() ? 0 : shape[0] / experts);
    const bool usual = a_runs_along_inputs(tensor);
    const std::string advice =
        experts == 1
            ? ""
            : fmt::format(". If it was, its factors are the other way round. {}", kHowToState);
    const Factor from_a =
        view(*a, Packing::kLoraA, experts, extent(tensor, usual ? kColumn : kRow), rank, advice);
    const Factor from_b =
        view(*b, Packing::kLoraB, experts, extent(tensor, usual ? kRow : kColumn), rank, advice);
    add_update(tensor, scale, usual ? from_b : from_a, usual ? from_a : from_b);

    const auto bias = named_.find(layer + ".bias");
    if (bias == named_.end()) return true;
    if (const Entry* values = take(layer + ".lora_B.bias")) {
      add_update(bias->second, scale, view(*values, Packing::kVector, 1, extent(tensor, kRow), 1),
                 just_one());
    } else if (settings_.has_bias && key == layer) {
      fail("missing tensor {}.lora_B.bias; the adapter is incomplete", layer);
    }
    return true;
  }

  void add_embedding(const StoredTensor& tensor) {
    const std::string layer = module_of(tensor.name);
    const auto [a, b] = take_pair(layer + ".lora_embedding_A", layer + ".lora_embedding_B");
    if (a == nullptr) return;
    const Dims& shape = a->second.shape;
    const auto [rank, scale] = scaling(tensor, layer, shape.empty() ? 0 : shape[0]);
    add_update(tensor, scale, view(*a, Packing::kLoraA, 1, extent(tensor, kRow), rank),
               view(*b, Packing::kLoraB, 1, extent(tensor, kColumn), rank));
  }

  // Automodel saves its own tensors for the families that it has no PEFT form for.
  void add_automodel_experts() {
    for (const StoredTensor& tensor : hf_layout(model_, {ExpertForm::kAutomodel})) {
      if (!first_in(tensor).is_expert_matrix()) continue;
      const std::string stem =
          module_of(tensor.name) + (tensor.pieces.size() == 1 ? ".lora_down" : ".lora_gate_and_up");
      const auto [a, b] = take_pair(stem + "_A", stem + "_B");
      if (a == nullptr) continue;
      const Dims& shape = a->second.shape;
      const auto [rank, scale] = scaling(tensor, tensor.name, shape.empty() ? 0 : shape.back());
      const int64_t experts = extent(tensor, kExpert);
      add_update(tensor, scale, view(*b, Packing::kStackedB, experts, extent(tensor, kRow), rank),
                 view(*a, Packing::kStackedA, experts, extent(tensor, kColumn), rank));
    }
  }

  // With bias="all", PEFT saves a module of modules_to_save and then, once more, the biases of its
  // trained and its retired copy.
  [[nodiscard]] bool is_superseded(const std::string& name) const {
    return std::ranges::any_of(
        std::array{".modules_to_save.bias", ".original_module.bias"}, [&](const char* end) {
          return name.ends_with(end) && unused_.contains(module_of(module_of(name)) + ".bias");
        });
  }

  void add_replacements() {
    std::vector<std::string> unknown;
    for (const auto& [name, entry] : unused_) {
      if (is_superseded(name)) continue;
      const auto found = named_.find(without_layer_wrappers(name));
      if (found == named_.end()) {
        unknown.push_back(entry->first);
        continue;
      }
      require_shape(*entry, found->second.shape, ", with a vocabulary of the same size");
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
  std::map<std::string, const Entry*> unused_;
  std::map<std::string, StoredTensor> named_;
  std::vector<const StoredTensor*> in_order_;
  std::set<std::pair<size_t, int64_t>> updated_;
  Changes changes_;
};

}  // namespace

Changes find_changes(const AdapterSettings& settings, const Container& tensors,
                     const Checkpoint& base) {
  if (tensors.empty()) fail("it holds no tensors");
  return Finder(settings, tensors, base).find();
}

}  // namespace reloom
