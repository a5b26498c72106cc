#include "save/adapter_plan.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "adapters/adapter_tensors.h"
#include "adapters/saved_values.h"
#include "adapters/targets.h"
#include "adapters/vocabulary.h"
#include "base/text.h"

namespace reloom {
namespace {

[[noreturn]] void refuse_change(const AdapterForm& form, const std::string& name,
                                std::string_view reason) {
  fail("the adapter changes {}, which {} cannot load: {}. Merge the adapter with --lora", name,
       form.loader_name, reason);
}

const Parameter& first_parameter(const LoraModule& module, const Model& model) {
  return model[module.slot->place.pieces.front().parameter];
}

// An update with no slot is an error, unless it cannot change what the loader's model computes.
void leave_out_rest(const LoneAdapter& adapter, const std::set<const Update*>& taken,
                    AdapterPlan& plan) {
  std::set<std::string> untrained;
  bool has_mtp =
      std::ranges::any_of(adapter.fitted.changes.replacements, [&](const Replacement& replacement) {
        return adapter.model()[replacement.place.pieces.front().parameter].is_mtp();
      });
  for (const Update& update : adapter.fitted.changes.updates) {
    if (taken.contains(&update)) continue;
    const Parameter& parameter = adapter.model()[update.parameter];
    const Range experts{update.first_expert, update.experts.size};
    if (parameter.is_mtp()) {
      has_mtp = true;
    } else if (!update.magnitudes &&
               (is_zero(update.rows, experts) || is_zero(update.columns, experts))) {
      untrained.insert(parameter.name);
    } else {
      refuse_change(plan.form, parameter.name, plan.form.refusal(parameter));
    }
  }
  if (has_mtp) {
    plan.notes.push_back(
        fmt::format("left behind: the changes to multi-token prediction, which {} does not adapt",
                    plan.form.loader_name));
  }
  if (!untrained.empty()) {
    plan.notes.push_back(fmt::format(
        "left behind: the factors of {}, which change nothing and {} cannot load",
        list_some(std::vector(untrained.begin(), untrained.end())), plan.form.loader_name));
  }
}

// A module with no factors stays only if its bundle needs it, with the highest rank there.
void complete_bundles(std::vector<LoraModule>& modules) {
  std::map<std::string_view, int64_t> ranks;
  for (const LoraModule& module : modules) {
    if (module.slot->bundle.empty()) continue;
    int64_t& rank = ranks[module.slot->bundle];
    rank = std::max(rank, module.rows.rank);
  }
  for (LoraModule& module : modules) {
    if (module.is_empty()) module.set_rank(ranks[module.slot->bundle]);
  }
  std::erase_if(modules, [](const LoraModule& module) { return module.rows.rank == 0; });
}

// PEFT has one switch for DoRA and one for lora_bias, and neither works with target_parameters.
void check_variants(const Model& model, const AdapterPlan& plan) {
  const auto check = [&](std::optional<FactorStack> LoraModule::*part, std::string_view variant) {
    const auto has_it = [&](const LoraModule& module) { return (module.*part).has_value(); };
    const auto example = std::ranges::find_if(plan.modules, has_it);
    if (example == plan.modules.end()) return;
    if (plan.form.loader != AdapterForm::Loader::kPeft) {
      refuse_change(plan.form, first_parameter(*example, model).name,
                    fmt::format("it has no {}", variant));
    }
    for (const LoraModule& module : plan.modules) {
      if (has_it(module) && module.slot->kind != Slot::Kind::kParameter) continue;
      refuse_change(plan.form, first_parameter(module, model).name,
                    fmt::format("it has {} for all modules or none, and none for routers and "
                                "fused experts",
                                variant));
    }
  };
  check(&LoraModule::lengths, "DoRA");
  check(&LoraModule::lora_bias, "lora_bias");
}

// SGLang and older vLLM ignore rank_pattern and alpha_pattern. With one scale that does no harm,
// though SGLang also needs one rank, and vLLM one for each matrix of a layer's experts.
void level_for_engine(const Model& model, AdapterPlan& plan) {
  const auto peers_of = [&](const LoraModule& module) {
    return plan.form.loader == AdapterForm::Loader::kSglang ? nullptr
                                                            : &first_parameter(module, model);
  };
  std::map<const Parameter*, int64_t> ranks;
  std::map<float, int64_t> values;
  for (const LoraModule& module : plan.modules) {
    int64_t& rank = ranks[peers_of(module)];
    rank = std::max(rank, module.rows.rank);
    for (const FactorStack::Part& part : module.rows.parts) {
      values[part.scale] += part.experts.size * part.indices.size * part.factor->rank;
    }
  }
  const float scale = weightiest(values);
  int64_t highest = 0;
  for (LoraModule& module : plan.modules) {
    module.set_rank(ranks[peers_of(module)]);
    module.set_scale(scale);
    highest = std::max(highest, module.rows.rank);
  }
  plan.notes.push_back(
      fmt::format("{} needs a --max-lora-rank of at least {}", plan.form.loader_name, highest));
}

// Engines apply factors and nothing else.
void refuse_saved_values(const LoneAdapter& adapter, AdapterPlan& plan) {
  const Model& model = adapter.model();
  const Changes& changes = adapter.fitted.changes;
  if (count_tokens(model) != count_tokens(*adapter.unadapted)) {
    refuse_change(plan.form, "the number of tokens", "it keeps the base's");
  }
  if (!adapter.value_head.empty()) {
    refuse_change(plan.form, "a value head",
                  "it takes only factors. To serve the language model alone, move the head's file "
                  "away from the adapter");
  }
  for (const TrainedRows& rows : changes.trained_rows) {
    refuse_change(plan.form, model[rows.parameter].name, "it has no trainable tokens");
  }
  std::vector<std::string> unchecked;
  for (const Replacement& replacement : changes.replacements) {
    const Parameter& parameter = model[replacement.place.pieces.front().parameter];
    if (parameter.is_mtp()) continue;
    const bool has_base = adapter.base_weights().has_value();
    if (!equals_base(adapter, replacement)) {
      refuse_change(plan.form, parameter.name,
                    fmt::format("it takes only factors, and that is saved whole{}",
                                has_base ? ""
                                         : ". If it is unchanged, give --config a folder with the "
                                           "base's weights, which show that"));
    }
    if (!has_base) unchecked.push_back(parameter.name);
  }
  if (unchecked.empty()) return;
  plan.notes.push_back(
      fmt::format("warning: left behind: the frozen values of {}, which are taken for the base's. "
                  "To have that checked, give --config a folder with the base's weights",
                  list_some(unchecked)));
}

void add_advice(const Model& model, AdapterPlan& plan) {
  const auto folded = std::ranges::count_if(
      plan.modules, [](const LoraModule& module) { return module.rows.folds_scales(); });
  if (folded > 0) {
    plan.notes.push_back(fmt::format(
        "{} has fewer scales than the adapter, so the rest is multiplied into {} of its factors",
        plan.form.loader_name, folded));
  }
  if (!plan.form.advice) return;
  for (const LoraModule& module : plan.modules) {
    std::string advice = plan.form.advice(first_parameter(module, model));
    if (!advice.empty() && std::ranges::count(plan.notes, advice) == 0) {
      plan.notes.push_back(std::move(advice));
    }
  }
}

}  // namespace

AdapterPlan::AdapterPlan(const LoneAdapter& adapter, std::string_view layout)
    : form(adapter_form(adapter, layout)) {
  const Model& model = adapter.model();
  const ChangeIndex changes(adapter.fitted.changes);
  std::set<const Update*> taken;
  for (const Slot& slot : form.slots) {
    if (slot.kind == Slot::Kind::kPlain) continue;
    modules.push_back(compose_module(slot, model, changes, taken));
  }
  complete_bundles(modules);
  check_variants(model, *this);
  leave_out_rest(adapter, taken, *this);
  if (modules.empty()) {
    fail("{} has no factors that {} loads. Merge the adapter with --lora", adapter.path.string(),
         form.loader_name);
  }
  if (form.loader == AdapterForm::Loader::kPeft) {
    plan_saved_values(adapter, changes, *this);
  } else {
    refuse_saved_values(adapter, *this);
    level_for_engine(model, *this);
  }
  add_advice(model, *this);
}

// PEFT wraps a module once for each of its target_parameters, so the first lies innermost.
std::vector<std::string> layer_names(const std::vector<LoraModule>& modules) {
  std::vector<std::string> names(modules.size());
  std::map<std::string, std::string> wrappers;
  for (size_t left = modules.size(); left > 0; --left) {
    const std::string module = module_of(modules[left - 1].slot->place.name);
    std::string& wrapper = wrappers[module];
    names[left - 1] = module + wrapper;
    wrapper += kLayerWrapper;
  }
  return names;
}

}  // namespace reloom
