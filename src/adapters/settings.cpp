#include "adapters/settings.h"

#include <algorithm>
#include <array>

#include "adapters/patterns.h"
#include "base/choice.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/folder.h"

namespace reloom {
namespace {

constexpr std::string_view kAutomodelAdapterFile = "automodel_peft_config.json";

// clang-format off
constexpr auto kKnownKeys = std::to_array<std::string_view>({
    // Read here.
    "alpha_pattern", "ensure_weight_tying", "fan_in_fan_out", "init_lora_weights", "lora_alpha",
    "lora_bias", "peft_type", "peft_version", "r", "rank_pattern", "use_rslora",
    // Read by Targets.
    "exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_save",
    "target_modules", "target_parameters",
    // The tensors show what these chose.
    "bias", "modules_to_tie", "target_modules_to_tie",
    // These do not bear on a merge.
    "auto_mapping", "base_model_name_or_path", "eva_config", "inference_mode", "lora_dropout",
    "megatron_core", "qalora_group_size", "revision", "runtime_config", "task_type"});
// clang-format on

// The others take a part out of the base, which the trained factors then hold.
constexpr auto kInitsThatKeepTheBase =
    std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "mica", "nora"});

void refuse_variants(const Json& config) {
  if (const auto type = required_value<std::string>(config, "peft_type"); type != "LORA") {
    fail("peft_type is {}, and only LORA is supported. {}", type, kMergeWithPeft);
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

AdapterSettings read_peft(const Json& config) {
  refuse_variants(config);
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
  settings.targets = Targets(config);
  return settings;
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

AdapterSettings read_adapter_settings(const fs::path& folder) {
  const fs::path file = folder / kAdapterConfigFile;
  const Json config = read_json_object(file);
  AdapterSettings settings = in_context(file.string(), [&] { return read_peft(config); });
  if (const fs::path other = folder / kAutomodelAdapterFile; is_present(other)) {
    const Json additions = read_json_object(other);
    in_context(other.string(), [&] { add_automodel(additions, settings); });
  }
  return settings;
}

}  // namespace reloom
