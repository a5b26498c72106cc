#include "adapters/completeness.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/text.h"
#include "models/family.h"

namespace reloom {
namespace {

// The experts' shares of parameters that some change reaches. A matrix is known by these, since it
// may have several names.
class Reached {
 public:
  explicit Reached(const Model& model) : model_(model) {}

  void add(size_t parameter, Range experts) {
    has_experts_ |= model_[parameter].per_expert;
    kinds_.emplace(model_[parameter].tower, model_[parameter].local_name());
    for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
      shares_.emplace(parameter, expert);
    }
  }

  [[nodiscard]] bool has_experts() const { return has_experts_; }
  // In any layer.
  [[nodiscard]] bool has_kind(const Parameter& parameter) const {
    return parameter.per_expert ? has_experts_
                                : kinds_.contains({parameter.tower, parameter.local_name()});
  }
  [[nodiscard]] bool has_all(const StoredTensor& tensor) const {
    return std::ranges::all_of(tensor.pieces, [&](const Piece& piece) {
      const Range experts = piece.region[kExpert];
      for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
        if (!shares_.contains({piece.parameter, expert})) return false;
      }
      return true;
    });
  }

 private:
  const Model& model_;
  std::set<std::pair<size_t, int64_t>> shares_;
  std::set<std::pair<Tower, std::string_view>> kinds_;
  bool has_experts_ = false;
};

Targets::Module describe_module(const StoredTensor& tensor, const Parameter& parameter,
                                const Family& family) {
  // Where transformers 4 had a module for each expert, the router was a linear layer too.
  const bool linear_router =
      parameter.use == Use::kRouter && family.find(ExpertForm::kInMemory) != nullptr;
  return {module_of(tensor.name), parameter.is_projection() || linear_router,
          family.peft_defaults &&
              (parameter.local_name() == "attention.q" || parameter.local_name() == "attention.v")};
}

void refuse_if_any(std::span<const std::string> names, std::string_view setting,
                   std::string_view lack, std::string_view way_out) {
  if (names.empty()) return;
  fail(
      "the config's {} includes {}, but the file has no {} for that; the adapter is incomplete. If "
      "training did leave that out, {} in adapter_config.json",
      setting, list_some(names), lack, way_out);
}

}  // namespace

void Omissions::refuse_any() const {
  refuse_if_any(modules, "target_modules", "factors",
                "say so with layers_to_transform or exclude_modules");
  refuse_if_any(parameters, "target_parameters", "factors", "name the trained ones in full");
  refuse_if_any(saved, "modules_to_save", "values", "name the trained ones in full");
}

void require_complete(const AdapterSettings& settings, const Model& model,
                      std::span<const StoredTensor* const> tensors, const Changes& changes) {
  const Targets& targets = settings.targets;
  Reached updated(model);
  Reached replaced(model);
  for (const Update& update : changes.updates) updated.add(update.parameter, update.experts);
  for (const Replacement& replacement : changes.replacements) {
    if (replacement.frozen) continue;
    for (const Piece& piece : replacement.place.pieces) {
      replaced.add(piece.parameter, piece.region[kExpert]);
    }
  }
  const Family& family = model.family("an adapter");
  // For the older families PEFT turns the names of transformers 4's experts and routers into
  // target_parameters. For others, such a name may match no module that it trained.
  const bool may_skip_experts =
      !updated.has_experts() &&
      std::ranges::count(guessable_families(), family.class_name, &Family::class_name) == 0;
  Omissions omitted;
  for (const StoredTensor* tensor : tensors) {
    const Piece& piece = tensor->pieces.front();
    const Parameter& parameter = model[piece.parameter];
    if (parameter.is_mtp() || updated.has_all(*tensor)) continue;
    const bool is_module = parameter.is_matrix() && tensor->name.ends_with(".weight");
    const bool is_one_expert = is_module && parameter.per_expert;
    if (targets.saves_module(module_of(tensor->name))) {
      // transformers 5 has no module for each expert, so a name such as up_proj may save none.
      const std::string module = module_of(tensor->name);
      const bool by_leaf = targets.saves_module(module.substr(module.rfind('.') + 1));
      const bool optional = (parameter.keep_f32 && parameter.bias) ||
                            (is_one_expert && by_leaf && !replaced.has_experts());
      if (!optional && !replaced.has_all(*tensor)) omitted.saved.push_back(tensor->name);
    } else if (targets.has_parameter(tensor->name)) {
      omitted.parameters.push_back(tensor->name);
    } else if (is_module) {
      const auto is_trained = [&](const Piece& part) {
        return updated.has_kind(model[part.parameter]);
      };
      if (settings.overstates_targets && !std::ranges::all_of(tensor->pieces, is_trained)) continue;
      if (may_skip_experts && (parameter.per_expert || parameter.use == Use::kRouter)) continue;
      // Where no expert has factors, the first stands for the others against a slow pattern.
      const bool spared = is_one_expert && targets.is_pattern() && !updated.has_experts() &&
                          piece.region[kExpert].begin > 0;
      if (!spared && targets.has_module(describe_module(*tensor, parameter, family))) {
        omitted.modules.push_back(module_of(tensor->name));
      }
    }
  }
  omitted.refuse_any();
}

}  // namespace reloom
