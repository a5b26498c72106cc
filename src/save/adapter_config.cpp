#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "adapters/targets.h"
#include "base/json.h"
#include "save/adapter_plan.h"

namespace reloom {
namespace {

// The release whose rules the output follows. They tell which way round experts' factors are.
constexpr std::string_view kPeftVersion = "0.22.0";

using NameSet = std::set<std::string>;

// PEFT takes a name for all that end with it.
class Endings {
 public:
  Endings(NameSet all, bool in_full) : all_(std::move(all)), in_full_(in_full) {}

  // The shortest that take the chosen names and no others.
  [[nodiscard]] NameSet of(const NameSet& chosen, bool parameters = false) const {
    if (in_full_ || chosen.empty()) return chosen;
    std::unordered_set<std::string_view> taken;
    for (const std::string& name : all_) {
      if (chosen.contains(name)) continue;
      for (size_t start = 0; start != std::string::npos; start = next_part(name, start)) {
        taken.insert(std::string_view{name}.substr(start));
      }
    }
    NameSet endings;
    for (const std::string& name : chosen) {
      std::string_view shortest = name;
      for (size_t start = 0; start != std::string::npos; start = next_part(name, start)) {
        const std::string_view ending = std::string_view{name}.substr(start);
        // A bare number, or a parameter without its module, would say nothing to a reader.
        const bool is_bare = (ending[0] >= '0' && ending[0] <= '9') || ending == "weight" ||
                             (parameters && ending.find('.') == std::string_view::npos);
        if (!is_bare && !taken.contains(ending)) shortest = ending;
      }
      endings.emplace(shortest);
    }
    return endings;
  }

 private:
  static size_t next_part(const std::string& name, size_t start) {
    const size_t dot = name.find('.', start);
    return dot == std::string::npos ? dot : dot + 1;
  }

  NameSet all_;
  bool in_full_;
};

// Every tensor, and every module that holds one.
NameSet all_names(const AdapterForm& form) {
  NameSet names;
  const auto add = [&](std::string name) {
    while (names.insert(name).second) name = module_of(name);
  };
  for (const Slot& slot : form.slots)
    add(slot.listed_as.empty() ? slot.place.name : slot.listed_as);
  for (const std::string& name : form.other_names) add(name);
  return names;
}

// What target_modules, target_parameters and the patterns call it.
std::string key_of(const LoraModule& module) {
  const Slot& slot = *module.slot;
  if (!slot.listed_as.empty()) return slot.listed_as;
  return slot.kind == Slot::Kind::kParameter ? slot.place.name : module_of(slot.place.name);
}

// With the fewest digits that give the scale back.
double alpha_of(const LoraModule& module) {
  const auto rank = static_cast<double>(module.rows.rank);
  const double exact = module.rows.scale * rank;
  for (double unit = 1; unit < 1e12; unit *= 10) {
    const double alpha = std::round(exact * unit) / unit;
    if (static_cast<float>(alpha / rank) == module.rows.scale) return alpha;
  }
  return exact;
}

Json as_number(double value) {
  const bool is_whole = value == std::round(value) && std::abs(value) < 1e15;
  return is_whole ? Json(static_cast<int64_t>(value)) : Json(value);
}

// The commonest rank and alpha are the config's own, and the patterns have the rest.
void add_ranks_and_alphas(const AdapterPlan& plan, Json& config) {
  using RankAndAlpha = std::pair<int64_t, double>;
  std::map<RankAndAlpha, NameSet> groups;
  std::map<RankAndAlpha, int64_t> counts;
  NameSet keys;
  for (const LoraModule& module : plan.modules) {
    const RankAndAlpha own{module.rows.rank, alpha_of(module)};
    groups[own].insert(key_of(module));
    keys.insert(key_of(module));
    ++counts[own];
  }
  const auto [rank, alpha] = weightiest(counts);
  config["r"] = rank;
  config["lora_alpha"] = as_number(alpha);
  config["rank_pattern"] = config["alpha_pattern"] = Json::object();
  const Endings endings(std::move(keys), plan.form.needs_full_names);
  for (const auto& [own, names] : groups) {
    if (own.first == rank && own.second == alpha) continue;
    for (const std::string& key : endings.of(names)) {
      if (own.first != rank) config["rank_pattern"][key] = own.first;
      if (own.second != alpha) config["alpha_pattern"][key] = as_number(own.second);
    }
  }
}

void add_targets(const AdapterPlan& plan, Json& config) {
  const Endings endings(all_names(plan.form), plan.form.needs_full_names);
  NameSet modules;
  NameSet parameters;
  for (const LoraModule& module : plan.modules) {
    (module.slot->kind == Slot::Kind::kParameter ? parameters : modules).insert(key_of(module));
  }
  const auto or_null = [](const NameSet& names) { return names.empty() ? Json() : Json(names); };
  config["target_modules"] = endings.of(modules);
  config["target_parameters"] = or_null(endings.of(parameters, true));
  config["modules_to_save"] =
      or_null(endings.of({plan.saved_modules.begin(), plan.saved_modules.end()}));
  for (const SavedTokens& tokens : plan.tokens) {
    config["trainable_token_indices"][*endings.of({tokens.module}).begin()] = tokens.rows->tokens;
  }
}

// So that PEFT trains and saves them again.
std::string_view trained_biases(const AdapterPlan& plan) {
  std::string_view trained = "none";
  for (const SavedTensor& tensor : plan.saved) {
    const auto holds_it = [&](const std::string& module) {
      return tensor.name.starts_with(module + ".");
    };
    if (!tensor.name.ends_with("bias") || std::ranges::any_of(plan.saved_modules, holds_it)) {
      continue;
    }
    if (!tensor.name.ends_with(".base_layer.bias")) return "all";
    trained = "lora_only";
  }
  return trained;
}

Json task_of(const LoneAdapter& adapter) {
  if (adapter.config->contains("task_type")) return adapter.config->at("task_type");
  const Json* classes = find_value(*adapter.fitted.base.config, "architectures");
  const std::string name = classes == nullptr ? "" : json_brief(*classes);
  if (name.find("ForSequenceClassification") != std::string::npos) return "SEQ_CLS";
  return name.find("ForTokenClassification") != std::string::npos ? "TOKEN_CLS" : "CAUSAL_LM";
}

// AutoPeftModel takes the class from the task, or else from auto_mapping. It only warns if that
// class has none of the adapter's names.
void add_class(const LoneAdapter& adapter, const AdapterPlan& plan, Json& config) {
  const Json* classes = find_value(*adapter.fitted.base.config, "architectures");
  const auto is_inner = [](const Slot& slot) { return slot.place.name.starts_with("model."); };
  const bool is_bases = plan.form.loader == AdapterForm::Loader::kPeft &&
                        !adapter.model().is_carried() && classes != nullptr && !classes->empty() &&
                        std::ranges::any_of(plan.form.slots, is_inner);
  Json& task = config["task_type"];
  // For these, AutoModelForCausalLM loads the language model alone.
  const std::string& type = adapter.model().model_type();
  if (is_bases && task == "CAUSAL_LM" && (type == "qwen3_5" || type == "qwen3_5_moe")) {
    task = nullptr;
  }
  if (!task.is_null()) return;
  const Json* stated = find_value(*adapter.config, "auto_mapping");
  if (is_bases) {
    config["auto_mapping"] = {{"base_model_class", classes->front()},
                              {"parent_library", "transformers"}};
  } else if (stated != nullptr) {
    // Not Unsloth's marks, which say how the source's factors lie.
    for (const char* key : {"base_model_class", "parent_library"}) {
      if (const Json* value = find_value(*stated, key)) config["auto_mapping"][key] = *value;
    }
  }
}

}  // namespace

std::string adapter_config_text(const LoneAdapter& adapter, const AdapterPlan& plan) {
  const Json& source = *adapter.config;
  Json config = {
      {"peft_type", "LORA"},
      {"peft_version", kPeftVersion},
      {"task_type", task_of(adapter)},
      {"base_model_name_or_path", adapter.base_name},
      {"revision", adapter.base_revision.empty() ? Json() : Json(adapter.base_revision)},
      {"inference_mode", true},
      {"bias", trained_biases(plan)},
      {"use_rslora", false},
      {"use_dora", plan.modules.front().lengths.has_value()},
      {"lora_bias", plan.modules.front().lora_bias.has_value()},
      {"fan_in_fan_out", optional_value<bool>(source, "fan_in_fan_out").value_or(false)},
  };
  add_class(adapter, plan, config);
  add_targets(plan, config);
  add_ranks_and_alphas(plan, config);
  // PEFT has no dropout for target_parameters.
  config["lora_dropout"] = config["target_parameters"].is_null()
                               ? optional_value<double>(source, "lora_dropout").value_or(0)
                               : 0.0;
  return json_text(config);
}

}  // namespace reloom
