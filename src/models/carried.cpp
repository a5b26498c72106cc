#include "models/carried.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/json.h"
#include "models/family.h"
#include "models/modules/score_head.h"
#include "tensor/fold.h"

namespace reloom {
namespace {

constexpr std::string_view kDigits = "0123456789";
// Each costs memory, though a file's header states a thousand in a few bytes.
constexpr int64_t kMostMatrices = 1 << 21;
// Each nested key repeats those around it.
constexpr size_t kMostKeyBytes = 64 * kMiB;
constexpr std::array kDtypeKeys = {"dtype", "torch_dtype"};
// The second is MLX's, and the third an early spelling of compressed-tensors'.
constexpr std::array kQuantizationKeys = {"quantization_config", "quantization",
                                          "compression_config"};

// Sorts as the name does, but with "layers.9" before "layers.10".
std::string sorting_key(std::string_view name) {
  std::string key;
  while (!name.empty()) {
    const size_t digits = std::min(name.find_first_not_of(kDigits), name.size());
    if (digits > 0) key += {'0', static_cast<char>(std::min<size_t>(digits, 127))};
    key += name.substr(0, std::max<size_t>(digits, 1));
    name.remove_prefix(std::max<size_t>(digits, 1));
  }
  return key;
}

// These change with who saved the model, or bear only on training and generating.
bool is_incidental(std::string_view key) {
  constexpr std::array kKeys = {"architectures",        "auto_map",
                                "bos_token_id",         "dtype",
                                "eos_token_id",         "gradient_checkpointing",
                                "initializer_range",    "output_attentions",
                                "output_hidden_states", "output_router_logits",
                                "pad_token_id",         "return_dict",
                                "router_aux_loss_coef", "task_specific_params",
                                "torch_dtype",          "transformers_version",
                                "unsloth_version",      "use_cache"};
  return std::ranges::find(kKeys, key) != kKeys.end() || key.starts_with('_') ||
         key.ends_with("dropout") || key.ends_with("pdrop");
}

// Both versions of transformers' spellings as one.
std::string spelled(const std::string& prefix, const std::string& key) {
  constexpr std::string_view kRope = "rope_scaling.";
  if (key == "rope_parameters") return prefix + "rope_scaling";
  if (!prefix.ends_with(kRope)) return prefix + key;
  if (key == "rope_theta" || key == "partial_rotary_factor") {
    return prefix.substr(0, prefix.size() - kRope.size()) + key;
  }
  return prefix + (key == "type" ? "rope_type" : key);
}

void add_keys(const Json& object, const std::string& prefix,
              std::map<std::string, std::string>& keys, size_t& bytes) {
  for (const auto& item : object.items()) {
    const Json& value = item.value();
    if (value.is_null() || is_incidental(item.key())) continue;
    const std::string key = spelled(prefix, item.key());
    bytes += key.size();
    if (bytes > kMostKeyBytes) fail("the config's nested keys are over the limit of 64 MiB");
    if (value.is_object() && !value.contains(kFloatTag)) {
      add_keys(value, key + ".", keys, bytes);
    } else if (!key.ends_with("rope_scaling.rope_type") || value != "default") {
      // Two spellings that disagree both count.
      const std::string text = foreign_text(value);
      const auto [known, is_new] = keys.try_emplace(key, text);
      if (!is_new && known->second != text) known->second += " and " + text;
    }
  }
}

bool is_nested_config(const std::string& key, const Json& value) {
  return value.is_object() && (key.ends_with("config") || value.contains("model_type")) &&
         std::ranges::find(kQuantizationKeys, key) == kQuantizationKeys.end();
}

void restate_dtype(std::string_view dtype, Json& config) {
  for (const char* key : kDtypeKeys) {
    if (find_value(config, key) != nullptr) config[key] = dtype;
  }
  for (const auto& item : config.items()) {
    if (is_nested_config(item.key(), item.value())) restate_dtype(dtype, item.value());
  }
}

}  // namespace

std::shared_ptr<const Model> carried_model(const Json& config, std::vector<CarriedTensor> tensors) {
  if (tensors.empty()) fail("the model has no tensors");
  std::multimap<std::string, CarriedTensor*> order;
  for (CarriedTensor& tensor : tensors) order.emplace(sorting_key(tensor.name), &tensor);
  std::vector<Parameter> parameters;
  parameters.reserve(tensors.size());
  int64_t matrices = 0;
  for (const auto& [key, tensor] : order) {
    Parameter& parameter = parameters.emplace_back();
    parameter.name = std::move(tensor->name);
    parameter.shape = tensor->shape;
    parameter.size = fold(tensor->shape);
    parameter.per_expert = parameter.size[kExpert] > 1;
    matrices += parameter.size[kExpert];
  }
  if (matrices > kMostMatrices) {
    fail("its tensors hold {} matrices, over the limit of {}", matrices, kMostMatrices);
  }
  return std::make_shared<const Model>(
      optional_value<std::string>(config, "model_type").value_or("unnamed"),
      carried_settings(config), std::move(parameters));
}

Settings carried_settings(const Json& config) {
  Settings settings;
  size_t bytes = 0;
  add_keys(config, "", settings.foreign, bytes);
  return settings;
}

const Json& text_config(const Json& config) {
  for (const char* key : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    const Json* nested = find_value(config, key);
    if (nested != nullptr && nested->is_object()) return text_config(*nested);
  }
  return config;
}

bool has_nested_config(const Json& config) {
  return std::ranges::any_of(
      config.items(), [](const auto& item) { return is_nested_config(item.key(), item.value()); });
}

bool has_family(const Json& config) {
  const auto type = optional_value<std::string>(config, "model_type");
  const Family* family = type ? find_family(*type) : nullptr;
  return family != nullptr && foreign_head(config).empty() &&
         (family->beyond == nullptr || family->beyond(config).empty());
}

bool ties_head(const Json& config) {
  constexpr std::string_view kKey = "tie_word_embeddings";
  const Json* tied = find_value(config, kKey);
  if (tied == nullptr) tied = find_value(text_config(config), kKey);
  return tied != nullptr && *tied == true;
}

bool declares_quantization(const Json& config) {
  for (const char* key : kQuantizationKeys) {
    const Json* settings = find_value(config, key);
    if (settings != nullptr && settings->is_object() && !settings->empty()) return true;
  }
  for (const auto& item : config.items()) {
    if (is_nested_config(item.key(), item.value()) && declares_quantization(item.value())) {
      return true;
    }
  }
  return false;
}

void erase_quantization(Json& config) { take_quantization(nullptr, config); }

void take_quantization(const Json& stored, Json& config) {
  for (const char* key : kQuantizationKeys) {
    config.erase(key);
    if (stored.contains(key)) config[key] = stored[key];
  }
  for (const auto& item : config.items()) {
    if (!is_nested_config(item.key(), item.value())) continue;
    const Json* nested = find_value(stored, item.key());
    take_quantization(nested == nullptr ? Json() : *nested, item.value());
  }
}

void write_dtype(std::string_view dtype, Json& config) {
  // transformers 4 reads the one, and 5 prefers the other.
  for (const char* key : kDtypeKeys) config[key] = dtype;
  restate_dtype(dtype, config);
}

}  // namespace reloom
