#include "adapters/settings.h"

#include <algorithm>
#include <array>
#include <set>

#include "adapters/patterns.h"
#include "base/choice.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/folder.h"

namespace reloom {
namespace {

constexpr std::string_view kTokensType = "TRAINABLE_TOKENS";
constexpr std::string_view kMetaFile = "lora_train_meta.json";
constexpr std::string_view kAutomodelAdapterFile = "automodel_peft_config.json";

// clang-format off
constexpr auto kKnownKeys = std::to_array<std::string_view>({
    // Read here.
    "alpha_pattern", "ensure_weight_tying", "fan_in_fan_out", "init_lora_weights", "lora_alpha",
    "lora_bias", "peft_type", "peft_version", "r", "rank_pattern", "use_rslora",
    "lora_B_layout", "token_indices", "trainable_token_indices", "unsloth_fused_expert_lora",
    "use_dora",
    // Read by Targets.
    "exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_save",
    "target_modules", "target_parameters",
    // The tensors show what these chose.
    "bias", "modules_to_tie", "target_modules_to_tie",
    // These do not bear on a merge.
    "auto_mapping", "base_model_name_or_path", "eva_config", "inference_mode", "lora_dropout",
    "megatron_core", "qalora_group_size", "revision", "runtime_config", "task_type",
    "init_weights", "unsloth_training_method"});
// clang-format on

// The others take a part out of the base, which the trained factors then hold.
constexpr auto kInitsThatKeepTheBase =
    std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "mica", "nora"});

void refuse_variants(const Json& config) {
  if (const auto type = required_value<std::string>(config, "peft_type");
      type != "LORA" && type != kTokensType) {
    fail("peft_type is {}, and only LORA and {} are supported. {}", type, kTokensType,
         kMergeWithPeft);
  }
  for (const auto& item : config.items()) {
    const Json& value = item.value();
    const bool is_off = value.is_boolean() ? !value.get<bool>() : value.empty();
    if (is_off || std::ranges::count(kKnownKeys, item.key()) != 0) continue;
    fail("'{}' is {}, which is not supported. {}", item.key(), json_brief(value), kMergeWithPeft);
  }
  const Json* init = find_value(config, "init_lora_weights");
  if (init == nullptr || init->is_boolean()) return;
  const auto name = json_as<std::string>(*init, "init_lora_weights");
  if (std::ranges::count(kInitsThatKeepTheBase, name) == 0) {
    fail(
        "init_lora_weights is '{}', so the adapter may belong to an altered base. Save it as a "
        "plain LoRA with path_initial_model_for_weight_conversion. Or: {}",
        name, kMergeWithPeft);
  }
}

Patterned read_patterned(const Json& config, std::string_view key, std::string_view patterns_key) {
  std::map<std::string, double> patterns;
  if (const Json* found = find_value(config, patterns_key)) {
    if (!found->is_object()) fail("'{}' is {}, not an object", patterns_key, json_brief(*found));
    for (const auto& item : found->items()) {
      patterns[item.key()] = json_as<double>(item.value(), patterns_key);
    }
  }
  return match_patterns(patterns, required_value<double>(config, key));
}

// Such as "0.19.1" or "0.19.2.dev0@commit".
ExpertRule rule_of_version(std::string_view version) {
  std::array<int64_t, 3> release{};
  std::string_view rest = version;
  for (int64_t& number : release) {
    const size_t digits = std::min(rest.find_first_not_of("0123456789"), rest.size());
    const auto parsed = parse_count(rest.substr(0, digits));
    if (!parsed) return ExpertRule::kUnknown;
    number = *parsed;
    rest.remove_prefix(std::min(digits + 1, rest.size()));
  }
  using Release = std::array<int64_t, 3>;
  if (rest.starts_with("dev") && release >= Release{0, 18, 2} && release <= Release{0, 19, 1}) {
    return ExpertRule::kUnknown;
  }
  if (release < Release{0, 19, 0}) return ExpertRule::kFirstAxis;
  return release == Release{0, 19, 0} ? ExpertRule::kOutputs : ExpertRule::kInputs;
}

std::vector<int64_t> read_tokens(const Json& list, std::string_view key) {
  if (!list.is_array()) fail("'{}' has {}, not a list of tokens", key, json_brief(list));
  std::vector<int64_t> tokens;
  tokens.reserve(list.size());
  for (const Json& token : list) tokens.push_back(json_as<int64_t>(token, key));
  const std::set<int64_t> sorted(tokens.begin(), tokens.end());
  if (sorted.empty() || sorted.size() != tokens.size() || *sorted.begin() < 0 ||
      *sorted.rbegin() >= INT32_MAX) {
    fail("'{}' has {}, but it should list tokens of the vocabulary, each once", key,
         json_brief(list));
  }
  return tokens;
}

void add_lora_tokens(const Json& config, AdapterSettings& settings) {
  constexpr std::string_view kKey = "trainable_token_indices";
  const Json* found = find_value(config, kKey);
  if (found == nullptr || found->empty()) return;
  if (!found->is_object()) {
    settings.tokens[""] = read_tokens(*found, kKey);
    return;
  }
  for (const auto& item : found->items())
    settings.tokens[item.key()] = read_tokens(item.value(), kKey);
}

AdapterSettings read_tokens_alone(const Json& config) {
  constexpr std::string_view kKey = "token_indices";
  const Json* list = find_value(config, kKey);
  if (list == nullptr) fail_missing_key(kKey);
  AdapterSettings settings;
  settings.ranks = settings.alphas = match_patterns({}, 0);
  settings.targets = Targets(Json{{"target_modules", Json::array()},
                                  {"modules_to_save", config.value("modules_to_save", Json())}});
  if (const Json* modules = find_value(config, "target_modules");
      modules != nullptr && modules->is_array()) {
    for (const Json& module : *modules) {
      settings.tokens[json_as<std::string>(module, "target_modules")] = read_tokens(*list, kKey);
    }
  }
  if (settings.tokens.empty()) settings.tokens[""] = read_tokens(*list, kKey);
  return settings;
}

// Unsloth marks the order in the config, and again in auto_mapping, which PEFT keeps on a new save.
std::map<std::string, ExpertOrder> read_expert_orders(const Json& config) {
  constexpr std::string_view kKey = "lora_B_layout";
  const auto order_in = [&](const Json& marks) {
    return choose<ExpertOrder>(
        kKey, required_value<std::string>(marks, kKey),
        {{"rank_major", ExpertOrder::kRankMajor}, {"grouped_by_expert", ExpertOrder::kByExpert}});
  };
  const auto for_both = [](ExpertOrder order) {
    return std::map<std::string, ExpertOrder>{{"gate_up_proj", order}, {"down_proj", order}};
  };
  const Json mapping = config.value("auto_mapping", Json());
  for (const Json* marks : {&config, &mapping}) {
    const Json* detail = find_value(*marks, "unsloth_fused_expert_lora");
    if (const Json* each = detail == nullptr ? nullptr : find_value(*detail, "parameters")) {
      std::map<std::string, ExpertOrder> orders;
      for (const auto& item : each->items()) orders[item.key()] = order_in(item.value());
      return orders;
    }
    if (find_value(*marks, kKey) != nullptr) return for_both(order_in(*marks));
  }
  const Json* unsloth = find_value(mapping, "unsloth_fixed");
  return for_both(unsloth != nullptr && *unsloth == true ? ExpertOrder::kOldUnsloth
                                                         : ExpertOrder::kRankMajor);
}

// verl's merger writes an alpha of 0 unless it finds this file, which lies in the actor's folder.
void take_verls_alpha(const fs::path& folder, Json& config) {
  const Json* alpha = find_value(config, "lora_alpha");
  if (alpha == nullptr || *alpha != 0) return;
  const fs::path real = fs::canonical(folder);
  for (const fs::path& place : {real, real.parent_path(), real.parent_path().parent_path()}) {
    if (!is_present(place / kMetaFile)) continue;
    const Json meta = read_json_object(place / kMetaFile);
    if (meta.value("r", Json()) == config.value("r", Json())) {
      config["lora_alpha"] = meta.value("lora_alpha", Json(0));
    }
    return;
  }
}

void add_automodel(const Json& config, AdapterSettings& settings) {
  settings.divides_expert_rank = optional_value<bool>(config, "moe_rank_scaling").value_or(false);
  if (const auto mark = optional_value<std::string>(config, "paramwrapper_layout")) {
    settings.expert_rule = choose<ExpertRule>(
        "paramwrapper_layout", *mark,
        {{"peft-0.18", ExpertRule::kFirstAxis}, {"peft-0.19.1", ExpertRule::kInputs}});
  }
}

}  // namespace

bool AdapterSettings::is_grouped_by_expert(const std::string& parameter,
                                           std::string_view model_type) const {
  // Those whose experts Unsloth ran in its own way. It reads their old adapters so to this day.
  constexpr auto kOwnForward = std::to_array<std::string_view>(
      {"deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite",
       "gpt_oss", "lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"});
  const auto found = expert_orders.find(parameter.substr(parameter.rfind('.') + 1));
  if (found == expert_orders.end()) return false;
  if (found->second != ExpertOrder::kOldUnsloth) return found->second == ExpertOrder::kByExpert;
  if (model_type.ends_with("_text")) model_type = model_type.substr(0, model_type.rfind('_'));
  return std::ranges::count(kOwnForward, model_type) != 0;
}

AdapterSettings adapter_settings(const Json& config) {
  refuse_variants(config);
  if (required_value<std::string>(config, "peft_type") == kTokensType)
    return read_tokens_alone(config);
  AdapterSettings settings;
  settings.ranks = read_patterned(config, "r", "rank_pattern");
  settings.alphas = read_patterned(config, "lora_alpha", "alpha_pattern");
  settings.rank_stabilized = optional_value<bool>(config, "use_rslora").value_or(false);
  settings.ensures_tying = optional_value<bool>(config, "ensure_weight_tying").value_or(false);
  if (const auto version = optional_value<std::string>(config, "peft_version")) {
    settings.expert_rule = rule_of_version(*version);
  }
  settings.fan_in_fan_out = optional_value<bool>(config, "fan_in_fan_out").value_or(false);
  settings.has_bias = optional_value<bool>(config, "lora_bias").value_or(false);
  settings.has_magnitudes = optional_value<bool>(config, "use_dora").value_or(false);
  add_lora_tokens(config, settings);
  settings.expert_orders = read_expert_orders(config);
  settings.targets = Targets(config);
  return settings;
}

AdapterSettings read_adapter_settings(const fs::path& folder) {
  const fs::path file = folder / kAdapterConfigFile;
  Json config = read_json_object(file);
  take_verls_alpha(folder, config);
  AdapterSettings settings = in_context(file.string(), [&] { return adapter_settings(config); });
  if (const fs::path other = folder / kAutomodelAdapterFile; is_present(other)) {
    const Json additions = read_json_object(other);
    in_context(other.string(), [&] { add_automodel(additions, settings); });
  }
  return settings;
}

}  // namespace reloom
