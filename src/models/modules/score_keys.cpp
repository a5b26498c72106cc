// How config.json states a score head.

#include <algorithm>
#include <array>
#include <iterator>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "models/config.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/score_head.h"

namespace reloom {
namespace {

constexpr std::string_view kClassesKey = "architectures";
constexpr std::string_view kLabelNamesKey = "id2label";
constexpr std::string_view kLabelIdsKey = "label2id";
constexpr std::string_view kHeadPrefixKey = "value_head_prefix";
// Reloom's own: TRL leaves no mark in the config.
constexpr std::string_view kBesideKey = "has_value_head";
constexpr std::string_view kSequenceEnding = "ForSequenceClassification";
constexpr std::string_view kTokenEnding = "ForTokenClassification";
// Each has a name in the config.
constexpr std::int64_t kMostLabels = 1 << 20;

constexpr std::string_view kWithBothClasses =
    "deepseek_v3 kimi_k2 gpt_oss llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_5 qwen3_moe "
    "qwen3_next";
constexpr std::string_view kWithSequenceClass = "gemma3 gemma3_text qwen3_5_text";

std::string named_class(const Json& config) {
  const Json* classes = find_value(config, kClassesKey);
  if (classes == nullptr || !classes->is_array() || classes->empty() ||
      !classes->front().is_string()) {
    return "";
  }
  const auto name = classes->front().get<std::string>();
  constexpr std::string_view kSharded = "FSDP";  // fully_shard makes a subclass.
  return name.starts_with(kSharded) ? name.substr(kSharded.size()) : name;
}

ScoreHead::Form form_of_class(std::string_view name) {
  if (name.ends_with(kSequenceEnding)) return ScoreHead::kSequence;
  if (name.ends_with(kTokenEnding)) return ScoreHead::kToken;
  const bool own =
      name == "RewardModel" || name == "CriticModel" || name == "LLMForSequenceRegression";
  return own ? ScoreHead::kOwnClass : ScoreHead::kNone;
}

std::string class_for(const Family& family, ScoreHead::Form form) {
  if (form == ScoreHead::kOwnClass) return "CriticModel";
  return fmt::format("{}{}{}", family.class_name.substr(0, family.class_name.rfind("For")),
                     family.model_type.ends_with("_text") ? "Text" : "",
                     form == ScoreHead::kToken ? kTokenEnding : kSequenceEnding);
}

std::int64_t stated_labels(const Json& config) {
  const Json* names = find_value(config, kLabelNamesKey);
  if (names != nullptr && !names->is_object()) {
    fail("'{}' should be an object, not {}", kLabelNamesKey, json_brief(*names));
  }
  const std::int64_t named = names == nullptr ? 0 : std::ssize(*names);
  if (find_value(config, kLabels.name) == nullptr) return named;
  const std::int64_t count = read_size(config, kLabels.name);
  if (named != 0 && named != count) {
    fail("'{}' is {}, but '{}' has {}", kLabels.name, count, kLabelNamesKey, named);
  }
  return count;
}

void state_labels(std::int64_t labels, Json& config) {
  if (labels > kMostLabels) fail("{} labels are over the limit of {}", labels, kMostLabels);
  if (config.contains(kLabels.name)) config[kLabels.name] = labels;
  const Json* names = find_value(config, kLabelNamesKey);
  if (names != nullptr && names->is_object() && std::ssize(*names) == labels) return;
  config[kLabelNamesKey] = config[kLabelIdsKey] = Json::object();
  for (std::int64_t label = 0; label < labels; ++label) {
    const std::string name = fmt::format("LABEL_{}", label);
    config[kLabelNamesKey][std::to_string(label)] = name;
    config[kLabelIdsKey][name] = label;
  }
}

}  // namespace

ScoreHead stated_head(const Json& config) {
  const ScoreHead::Form form = form_of_class(named_class(config));
  if (form == ScoreHead::kNone) {
    return is_on(config, kBesideKey) ? ScoreHead{ScoreHead::kBeside, 1, true} : ScoreHead{};
  }
  // Those classes give one value whatever the config says. transformers' look only for `score`.
  const bool own = form == ScoreHead::kOwnClass;
  return {form, own ? 1 : stated_labels(config),
          form == ScoreHead::kToken && optional_value<bool>(config, kScoreBias.name) != false,
          own && optional_value<std::string>(config, kHeadPrefixKey) == kRenamedScoreModule};
}

void state_head(const ScoreHead& head, const Family& family, Json& config) {
  std::string name = named_class(config);
  if (!head.replaces()) {
    name = family.class_name;
  } else if (form_of_class(name) != head.form) {
    name = class_for(family, head.form);
  }
  config[kClassesKey] = Json::array({name});
  config.erase(kBesideKey);
  if (head.form == ScoreHead::kBeside) config[kBesideKey] = true;
  if (!head.replaces()) return;
  state_labels(head.labels, config);
  if (head.form == ScoreHead::kToken && (!head.bias || config.contains(kScoreBias.name))) {
    config[kScoreBias.name] = head.bias;
  }
  if (head.renamed || config.contains(kHeadPrefixKey)) config[kHeadPrefixKey] = head.module();
}

void copy_head(const Json& from, Json& to) {
  if (stated_head(from).form == ScoreHead::kNone) return;
  for (const std::string_view key :
       {kClassesKey, kBesideKey, kLabels.name, kLabelNamesKey, kLabelIdsKey, kScoreBias.name,
        kHeadPrefixKey, kScoreMean.name, kScoreDeviation.name, std::string_view{"problem_type"},
        std::string_view{"normalize_reward"}}) {
    to.erase(key);
    if (const Json* value = find_value(from, key)) to[key] = *value;
  }
}

void read_score_keys(const Json& config, Settings& settings) {
  const ScoreHead head = stated_head(config);
  if (head.form == ScoreHead::kNone) return;
  constexpr std::int64_t kDefaultLabels = 2;
  settings.set(kScoreForm, head.form);
  settings.set(kLabels, head.labels == 0 ? kDefaultLabels : head.labels);
  settings.set(kScoreBias, head.bias);
  settings.set(kScoreRenamed, head.renamed);
  if (!is_on(config, "normalize_reward")) return;
  copy_setting(config, kScoreMean.name, kScoreMean, settings);
  copy_setting(config, kScoreDeviation.name, kScoreDeviation, settings);
}

std::string foreign_head(const Json& config) {
  const std::string name = named_class(config);
  if (form_of_class(name) != ScoreHead::kNone) {
    const Json* prefix = find_value(config, kHeadPrefixKey);
    const bool known =
        prefix == nullptr || *prefix == Json(kScoreModule) || *prefix == Json(kRenamedScoreModule);
    return known ? "" : fmt::format("a head named {}", json_brief(*prefix));
  }
  constexpr std::array kSigns = {"Reward", "Critic", "Score", "Classif", "Regress", "Answering"};
  const bool other = std::ranges::any_of(
      kSigns, [&](const char* sign) { return name.find(sign) != std::string::npos; });
  return other ? fmt::format("the class {}", json_brief(name)) : "";
}

bool has_class(const Family& family, ScoreHead::Form form) {
  const auto among = [&](std::string_view types) {
    return std::ranges::count(words_of(types), family.model_type) > 0;
  };
  return among(kWithBothClasses) || (form == ScoreHead::kSequence && among(kWithSequenceClass));
}

}  // namespace reloom
