#include "codecs/dialects/modelopt_settings.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/json.h"

namespace reloom {
namespace {

// Both spellings have these alike.
constexpr std::array kCommonKeys = {"quant_algo",
                                    "group_size",
                                    "quantized_layers",
                                    "pre_quant_scale",
                                    "has_zero_point",
                                    "kv_cache_quantized_layers",
                                    "kv_cache_schema_version",
                                    "kv_cache_deployment_supported"};

std::string capitals(std::string text) {
  for (char& letter : text) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return text;
}

void copy_common(const Json& from, Json& to) {
  for (const char* key : kCommonKeys) {
    if (const Json* value = find_value(from, key)) to[key] = *value;
  }
}

bool is_modelopts(const Json& settings) {
  if (const Json* method = find_value(settings, "quant_method")) {
    return method->is_string() && capitals(method->get<std::string>()).starts_with("MODELOPT");
  }
  const Json* producer = find_value(settings, "producer");
  const Json* name = producer != nullptr ? find_value(*producer, "name") : nullptr;
  if (name != nullptr && *name == "modelopt") return true;
  // Files that were written by hand, or from Megatron, may name no producer.
  const Json* details = find_value(settings, "quantization");
  return details != nullptr && find_value(*details, "quant_algo") != nullptr;
}

Json kv_cache_algorithm(const Json& settings) {
  if (const Json* named = find_value(settings, "kv_cache_quant_algo")) return *named;
  const Json* scheme = find_value(settings, "kv_cache_scheme");
  if (scheme == nullptr) return nullptr;
  if (!scheme->is_object()) return *scheme;
  if (optional_value<std::string>(*scheme, "type") == "int") return "INT8";
  return optional_value<int64_t>(*scheme, "num_bits") == 4 ? "NVFP4" : "FP8";
}

// Some versions state a group's size only among the groups, and call W4A16_NVFP4 NVFP4.
void complete_from_groups(const Json& settings, Json& details) {
  const Json* groups = find_value(settings, "config_groups");
  if (groups == nullptr || groups->empty() || details.contains("quantized_layers")) return;
  bool has_activations = false;
  for (const Json& group : *groups) {
    has_activations |= find_value(group, "input_activations") != nullptr;
    const Json* weights = find_value(group, "weights");
    const Json* size = weights != nullptr ? find_value(*weights, "group_size") : nullptr;
    if (size != nullptr && !details.contains("group_size")) details["group_size"] = *size;
  }
  if (!has_activations && modelopt_algorithm(details) == "NVFP4") {
    details["quant_algo"] = "W4A16_NVFP4";
  }
}

Json floats(int bits, bool dynamic, const Json& more = Json::object()) {
  Json form = {{"dynamic", dynamic}, {"num_bits", bits}, {"type", "float"}};
  form.update(more);
  return form;
}

// An algorithm in compressed-tensors' words, from which engines tell whether activations are
// quantized.
Json config_group(const Json& recipe) {
  const std::string algorithm = modelopt_algorithm(recipe);
  const auto size = [&](int64_t usual) {
    return optional_value<int64_t>(recipe, "group_size").value_or(usual);
  };
  const Json sixteen = {{"group_size", size(16)}};
  const Json micro = {{"group_size", size(32)}, {"strategy", "group"}};
  const auto both = [](Json weights, Json inputs) {
    return Json{{"input_activations", std::move(inputs)}, {"weights", std::move(weights)}};
  };
  if (algorithm == "NVFP4") return both(floats(4, false, sixteen), floats(4, false, sixteen));
  if (algorithm == "W4A16_NVFP4") return {{"weights", floats(4, false, sixteen)}};
  if (algorithm.starts_with("W4A8_")) return both(floats(4, false, sixteen), floats(8, false));
  if (algorithm == "MXFP4") return both(floats(4, false, micro), floats(4, true, micro));
  if (algorithm == "W4A16_MXFP4") return {{"weights", floats(4, false, micro)}};
  if (algorithm == "MXFP8") return both(floats(8, false, micro), floats(8, true, micro));
  if (algorithm == "FP8") return both(floats(8, false), floats(8, false));
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") {
    return both(floats(8, false, {{"strategy", "channel"}}),
                floats(8, true, {{"strategy", "token"}}));
  }
  const Json block = {{"strategy", "block"}, {"block_structure", {size(128), size(128)}}};
  return {{"weights", floats(8, false, block)}};
}

Json config_groups(const Json& details) {
  Json groups = Json::object();
  const auto targets_of = [&](const Json& recipe, Json& recipes) -> Json& {
    const auto index = std::find(recipes.begin(), recipes.end(), recipe) - recipes.begin();
    Json& group = groups[fmt::format("group_{}", index)];
    if (group.is_null()) {
      recipes.push_back(recipe);
      group = config_group(recipe);
    }
    return group["targets"];
  };
  Json recipes = Json::array();
  const Json* layers = find_value(details, "quantized_layers");
  if (layers == nullptr) {
    targets_of(details, recipes).push_back("Linear");
    return groups;
  }
  for (const auto& layer : layers->items())
    targets_of(layer.value(), recipes).push_back(layer.key());
  for (Json& group : groups) std::sort(group["targets"].begin(), group["targets"].end());
  return groups;
}

}  // namespace

std::string modelopt_algorithm(const Json& recipe) {
  return capitals(optional_value<std::string>(recipe, "quant_algo").value_or(""));
}

Json modelopt_file(const Json& settings) {
  if (!is_modelopts(settings)) return nullptr;
  Json file = {{"producer", settings.value("producer", Json{{"name", "modelopt"}})}};
  if (const Json* details = find_value(settings, "quantization")) {
    if (!details->is_object()) fail("quantization is {}, not an object", json_brief(*details));
    file["quantization"] = *details;
    return file;
  }
  Json details = {{"quant_algo", nullptr}, {"kv_cache_quant_algo", kv_cache_algorithm(settings)}};
  copy_common(settings, details);
  complete_from_groups(settings, details);
  details["exclude_modules"] =
      settings.value("ignore", settings.value("exclude_modules", Json::array()));
  file["quantization"] = std::move(details);
  return file;
}

Json modelopt_config(const Json& file) {
  const Json& details = file.at("quantization");
  const Json* excluded = find_value(details, "exclude_modules");
  Json settings = {{"config_groups", config_groups(details)},
                   {"ignore", excluded != nullptr ? *excluded : Json::array()}};
  copy_common(details, settings);
  if (const auto cache = optional_value<std::string>(details, "kv_cache_quant_algo")) {
    if (cache == "MIXED_PRECISION" || cache == "FP8_K_NVFP4_V") {
      settings["kv_cache_quant_algo"] = *cache;
    } else {
      settings["kv_cache_scheme"] = capitals(*cache) == "FP8" ? floats(8, false) : Json(*cache);
    }
  }
  settings["producer"] = file.at("producer");
  settings["quant_method"] = "modelopt";
  return settings;
}

}  // namespace reloom
