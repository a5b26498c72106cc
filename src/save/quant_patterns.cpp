#include "save/quant_patterns.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "base/json.h"
#include "base/text.h"
#include "models/carried.h"
#include "models/tensor_names.h"
#include "plan/fusing.h"

namespace reloom {
namespace {

constexpr std::string_view kWeight = ".weight";

// Those of one option, which may be separated by commas.
class Patterns {
 public:
  Patterns(std::string_view option, const std::vector<std::string>& texts) : option_(option) {
    for (const std::string_view list : texts) {
      for (size_t begin = 0, end = 0; end < list.size(); begin = end + 1) {
        end = std::min(list.find(',', begin), list.size());
        texts_.emplace_back(trim(list.substr(begin, end - begin)));
      }
      if (list.empty()) texts_.emplace_back();
    }
    used_.resize(texts_.size());
  }

  [[nodiscard]] bool empty() const { return texts_.empty(); }
  // The first that matches, or null. With `counts`, all that match have had an effect.
  const std::string* find(std::string_view tensor, bool counts = true) {
    const std::string* first = nullptr;
    for (size_t index = texts_.size(); index-- > 0;) {
      if (!matches_parts(texts_[index], tensor)) continue;
      first = &texts_[index];
      if (counts) used_[index] = true;
    }
    return first;
  }
  void require_effect(std::string_view what, std::string_view example) const {
    for (size_t index = 0; index < texts_.size(); ++index) {
      if (used_[index]) continue;
      fail("{} '{}' matches {}. Patterns are parts of modules' names, as in {} {}", option_,
           texts_[index], what, option_, example);
    }
  }

 private:
  std::string_view option_;
  std::vector<std::string> texts_;
  std::vector<bool> used_;
};

std::string_view leaf_of(std::string_view module) { return module.substr(module.rfind('.') + 1); }

bool is_named_as_table(std::string_view tensor) {
  const std::string_view leaf = leaf_of(parent_of(tensor));
  const bool embeds = leaf.find("emb") != std::string_view::npos &&
                      leaf.find("proj") == std::string_view::npos && !is_head_name(tensor);
  return embeds || is_embedding_name(tensor) || leaf == "wpe" || leaf.ends_with("_bias");
}

// The modules that hold some experts, whose routers lie beside them.
std::set<std::string_view> blocks_with_experts(const Layout& layout) {
  std::set<std::string_view> blocks;
  for (const StoredTensor& tensor : layout) {
    const std::string_view experts = experts_module(tensor.name);
    if (!experts.empty()) blocks.insert(parent_of(experts));
  }
  return blocks;
}

// Tells the linear layers of a carried model from its other tensors, as far as names can.
class CarriedTensors {
 public:
  CarriedTensors(const Checkpoint& checkpoint, const Layout& layout)
      : checkpoint_(checkpoint), blocks_(blocks_with_experts(layout)) {}

  // Why a loader would not take it quantized. Empty if it may be a linear layer's weight.
  [[nodiscard]] std::string fault_of(const StoredTensor& tensor) const {
    const size_t parameter = tensor.pieces.front().parameter;
    const Dims& shape = checkpoint_.model()[parameter].shape;
    const std::string_view module = parent_of(tensor.name);
    if (shape.size() != 2 || volume(shape) == 0) {
      return fmt::format("has the shape {} and is no matrix", to_string(shape));
    }
    if (!tensor.name.ends_with(kWeight)) return "is no linear layer's weight";
    const DType dtype = checkpoint_.source->storage(parameter).origin.dtype;
    if (!is_weight_dtype(dtype)) return fmt::format("is {}", name_of(dtype));
    if (is_named_as_table(tensor.name)) return "is an embedding";
    if (is_head_name(tensor.name) && ties_head(*checkpoint_.config)) {
      return "is tied to the embedding";
    }
    if (is_conv1d(*checkpoint_.config, tensor.name)) {
      return "is a Conv1D's, which is [in, out] and no linear layer to loaders";
    }
    const bool routes = leaf_of(module) == "router" || leaf_of(parent_of(module)) == "router" ||
                        (leaf_of(module) == "gate" && blocks_.contains(parent_of(module)));
    return routes ? "is a router" : "";
  }

 private:
  const Checkpoint& checkpoint_;
  std::set<std::string_view> blocks_;
};

bool holds_projections(const Model& model, const StoredTensor& tensor) {
  return std::ranges::all_of(tensor.pieces, [&](const Piece& piece) {
    return piece.parameter != Piece::kPadding && model[piece.parameter].is_projection();
  });
}

// "q_proj,k_proj,v_proj": the last parts of the names of some modules in layers.
std::string example_among(const std::vector<const StoredTensor*>& candidates) {
  constexpr size_t kMost = 12;
  std::vector<std::string> leaves;
  for (const StoredTensor* tensor : candidates) {
    const std::string leaf(leaf_of(parent_of(tensor->name)));
    if (split_at_layer(tensor->name) && !parse_count(leaf) && leaves.size() < kMost &&
        std::ranges::count(leaves, leaf) == 0) {
      leaves.push_back(leaf);
    }
  }
  return shell_quote(leaves.empty() ? "*_proj" : join(leaves, ","));
}

void check_groups(const std::vector<const StoredTensor*>& candidates,
                  const std::set<const StoredTensor*>& chosen) {
  std::vector<std::string_view> names;
  std::map<std::string_view, std::vector<size_t>> experts;
  for (const StoredTensor* tensor : candidates) {
    experts[experts_module(tensor->name)].push_back(names.size());
    // vLLM decodes the matrix that it joins to an indexer's head weights, so releases mix there.
    names.push_back(
        tensor->name.ends_with(".weights_proj.weight") ? "" : std::string_view{tensor->name});
  }
  const auto check = [&](const std::vector<size_t>& group, std::string_view why) {
    const auto is_chosen = [&](size_t index) { return chosen.contains(candidates[index]); };
    const auto in = std::ranges::find_if(group, is_chosen);
    const auto out = std::ranges::find_if_not(group, is_chosen);
    if (in == group.end() || out == group.end()) return;
    fail("the patterns choose {} but not {}, and {}. Quantize both or neither",
         parent_of(names[*in]), parent_of(names[*out]), why);
  };
  for (const auto& [module, group] : experts) {
    if (!module.empty()) check(group, "loaders hold a layer's experts together");
  }
  for (const std::vector<size_t>& group : fused_names(names)) check(group, "engines join them");
}

}  // namespace

std::vector<bool> choose_quantized(const Checkpoint& checkpoint, const Layout& layout,
                                   const Target& target) {
  const Model& model = checkpoint.model();
  const CarriedTensors carried(checkpoint, layout);
  Patterns only("--quant-only", target.quant_only);
  Patterns except("--quant-except", target.quant_except);
  std::vector<const StoredTensor*> candidates;
  std::set<const StoredTensor*> chosen;
  for (const StoredTensor& tensor : layout) {
    const bool excepted = except.find(tensor.name) != nullptr;
    const std::string fault = model.is_carried() ? carried.fault_of(tensor) : "";
    if (model.is_carried() ? fault.empty() : holds_projections(model, tensor)) {
      candidates.push_back(&tensor);
      if ((only.find(tensor.name) != nullptr || only.empty()) && !excepted) chosen.insert(&tensor);
    } else if (model.is_carried() && !excepted && !tensor.name.ends_with("bias")) {
      if (const std::string* pattern = only.find(tensor.name, false)) {
        fail("--quant-only '{}' matches {}, which {}. Narrow the pattern, or add --quant-except",
             *pattern, tensor.name, fault);
      }
    }
  }
  const std::string example = example_among(candidates);
  if (model.is_carried() && only.empty()) {
    if (candidates.empty()) fail("this carried model has no linear layer that loaders quantize");
    fail(
        "this '{}' model is only carried, and a shape does not show what is a linear layer. Name "
        "the modules to quantize, as in --quant-only {}, or follow a release with --like",
        model.model_type(), example);
  }
  only.require_effect("no projection that can be quantized", example);
  except.require_effect("no module", example);
  if (chosen.empty()) fail("--quant-except leaves nothing to quantize");
  if (!only.empty() || !except.empty()) check_groups(candidates, chosen);

  std::vector<bool> parameters(model.parameters().size());
  for (const StoredTensor* tensor : chosen) {
    for (const Piece& piece : tensor->pieces) parameters[piece.parameter] = true;
  }
  return parameters;
}

}  // namespace reloom
