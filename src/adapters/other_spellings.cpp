#include "adapters/other_spellings.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "adapters/targets.h"
#include "layouts/hf.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

using Spelling = std::pair<std::string_view, std::string_view>;

// A parameter that others give a module of its own beside the usual one, and that module.
constexpr auto kParted = std::to_array<Spelling>({{"delta.q", "in_proj_q"},
                                                  {"delta.k", "in_proj_k"},
                                                  {"delta.v", "in_proj_v"},
                                                  {"mamba.z", "gate_proj"},
                                                  {"mamba.x", "x_proj"}});
// Beside the experts.
constexpr auto kRouters = std::to_array<std::string_view>(
    {"gate", "router", "router.linear", "router.gate", "router.layer", "router.proj"});

class Speller {
 public:
  explicit Speller(const Model& model) : model_(model) {}

  void add(const StoredTensor& tensor) {
    constexpr std::string_view kAttention = ".self_attn.";
    if (const size_t at = tensor.name.find(kAttention); at != std::string::npos) {
      forms_["attn"].emplace_back(tensor).name.replace(at, kAttention.size(), ".attn.");
    }
    for (const Piece& piece : tensor.pieces) {
      const auto* parted =
          std::ranges::find(kParted, model_[piece.parameter].local_name(), &Spelling::first);
      if (parted == kParted.end()) continue;
      add_matrix("parted", fmt::format("{}.{}", module_of(module_of(tensor.name)), parted->second),
                 concatenated(model_, {piece.parameter}));
    }
    constexpr std::string_view kExpertsModule = ".experts.";
    const size_t first = tensor.pieces.front().parameter;
    const size_t at = tensor.name.find(kExpertsModule);
    if (at == std::string::npos || !model_[first].is_expert_matrix() ||
        model_[first].local_name() == "experts.down")
      return;
    const std::string block = tensor.name.substr(0, at);
    if (blocks_.insert(block).second)
      add_experts(block, first, tensor.pieces.front().along[kRow].step == 2);
  }

  // Automodel adapts it under the name of its own module.
  void add_mtp_merge(size_t parameter) {
    for (const std::string& name : hf_spellings(model_, parameter)) {
      if (!name.ends_with(".eh_proj.weight")) continue;
      add_matrix(name, module_of(name), concatenated(model_, {parameter}));
    }
  }

  Layout take(const ModuleNames& unplaced) && {
    Layout all;
    for (auto& [form, layout] : forms_) {
      const auto is_used = [&](const StoredTensor& tensor) {
        return unplaced.contains(module_of(tensor.name));
      };
      if (std::ranges::any_of(layout, is_used)) all.insert(all.end(), layout.begin(), layout.end());
    }
    return all;
  }

 private:
  void add_matrix(const std::string& form, const std::string& module, const Rows& rows,
                  std::optional<int64_t> expert = {}) {
    forms_[form].push_back(join_rows(model_, module + ".weight", rows, {.expert = expert}));
  }

  void add_experts(const std::string& block, size_t any, bool interleaved) {
    const int layer = model_[any].layer;
    const std::optional<size_t> gate = model_.find(layer, "experts.gate");
    const size_t up = model_.index(layer, "experts.up");
    const Rows ups = concatenated(model_, {up});
    const Rows downs = concatenated(model_, {model_.index(layer, "experts.down")});
    const Rows gates = gate ? concatenated(model_, {*gate}) : Rows();
    const Rows fused = !gate         ? ups
                       : interleaved ? alternating(model_, *gate, up)
                                     : concatenated(model_, {*gate, up});
    // A family may have two names for the block, and an adapter uses one.
    const std::string kind = block.substr(layer_of(block + ".").size());
    const std::string experts = block + ".experts";
    add_matrix(kind + " stacks", experts + ".w1", gate ? gates : ups);
    add_matrix(kind + " stacks", experts + ".w2", downs);
    if (gate) add_matrix(kind + " stacks", experts + ".w3", ups);
    for (int64_t expert = 0; expert < model_[up].size[kExpert]; ++expert) {
      add_matrix(kind + " lists", fmt::format("{}.gate_up_projs.{}", experts, expert), fused,
                 expert);
      add_matrix(kind + " lists", fmt::format("{}.down_projs.{}", experts, expert), downs, expert);
      if (gate)
        add_matrix(kind + " apart", fmt::format("{}.{}.gate_proj", experts, expert), gates, expert);
      add_matrix(kind + " apart", fmt::format("{}.{}.up_proj", experts, expert), ups, expert);
      add_matrix(kind + " apart", fmt::format("{}.{}.down_proj", experts, expert), downs, expert);
    }
    const size_t router = model_.index(layer, "router");
    for (const std::string_view name : kRouters) {
      const std::string module = fmt::format("{}.{}", block, name);
      add_matrix(fmt::format("{} {}", kind, name), module, concatenated(model_, {router}));
      if (const std::optional<size_t> bias = model_.bias_of(router)) {
        forms_[fmt::format("{} {}", kind, name)].push_back(
            join_rows(model_, module + ".bias", concatenated(model_, {*bias})));
      }
    }
  }

  const Model& model_;
  std::set<std::string> blocks_;
  std::map<std::string, Layout> forms_;
};

}  // namespace

Layout other_spellings(const Model& model, const Layout& usual, const ModuleNames& unplaced) {
  if (unplaced.empty()) return {};
  Speller speller(model);
  for (const StoredTensor& tensor : usual) {
    const size_t first = tensor.pieces.front().parameter;
    if (!model[first].is_mtp()) speller.add(tensor);
    if (model[first].local_name() == "mtp.merge") speller.add_mtp_merge(first);
  }
  return std::move(speller).take(unplaced);
}

bool is_stack_of_modules(const StoredTensor& tensor) {
  return tensor.name.ends_with(".weight") &&
         module_of(module_of(tensor.name)).ends_with(".experts") &&
         tensor.pieces.front().along[kExpert].axis != Along::kNowhere;
}

}  // namespace reloom
