// Kimi-K2.5's config outside `text_config`. The release's own code and transformers each ignore the
// other's keys for the tower, so both are read and both are written.

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "models/config.h"
#include "models/families/kimi_k25.h"
#include "models/families/rows.h"
#include "models/modules/moon_vision.h"
#include "models/modules/tower_keys.h"

namespace reloom::family {
namespace {

constexpr std::string_view kVisionKey = "vision_config";
constexpr std::string_view kMergeKey = "merge_kernel_size";

// A config of changes meets one in which both are already written.
void require_same_twice(const Json& config, std::string_view keys) {
  const std::vector<std::string_view> names = words_of(keys);
  const Json* makers = find_value(config, names.front());
  const Json* theirs = find_value(config, names.back());
  if (makers == nullptr || theirs == nullptr || *makers == *theirs) return;
  fail(
      "'{}' is {} but '{}' is {}. The release's own code reads the first and transformers the "
      "second, so set both to the tower's value, also where a --config changes one",
      names.front(), json_brief(*makers), names.back(), json_brief(*theirs));
}

ConfigRow spelled_twice(const AnySetting& setting, std::string_view keys,
                        const SettingValue& usual) {
  const ConfigRow row = key(setting, keys);
  return {[=](const Json& config, Settings& s) {
            const auto stated = [&](std::string_view name) {
              return find_value(config, name) != nullptr;
            };
            require_same_twice(config, keys);
            if (std::ranges::any_of(words_of(keys), stated)) return row.read(config, s);
            s.set_value(setting, usual);
          },
          [=](const Settings& s, Json& config) {
            for (const std::string_view name : words_of(keys))
              config[name] = as_json(s.value(setting));
          }};
}

void read_merged_patches(const Json& config, Settings& s) {
  const Json* sizes = find_value(config, kMergeKey);
  if (sizes == nullptr || !sizes->is_array() || sizes->size() != 2) {
    fail("'{}' should be a list of two sizes", kMergeKey);
  }
  s.set(kMergedRows, read_size({{kMergeKey, sizes->front()}}, kMergeKey));
  s.set(kMergedColumns, read_size({{kMergeKey, sizes->back()}}, kMergeKey));
}

void write_merged_patches(const Settings& s, Json& config) {
  config[kMergeKey] = {s[kMergedRows], s[kMergedColumns]};
  config["mm_hidden_size"] = s[kMoonHidden];
  config["text_hidden_size"] = s[kHidden];
}

void read_moon_theta(const Json& config, Settings& s) {
  s.set(kMoonTheta, kMoonTheta.off);
  for (const Json* place : {&config, find_value(config, "rope_parameters")}) {
    if (place == nullptr || find_value(*place, kTheta.name) == nullptr) continue;
    s.set(kMoonTheta, read_positive(*place, kTheta.name));
  }
}

void write_moon_theta(const Settings& s, Json& config) {
  Settings stated;
  read_moon_theta(config, stated);
  if (stated[kMoonTheta] == s[kMoonTheta]) return;
  config.erase(kTheta.name);
  config["rope_parameters"] = {{"rope_type", "axial"}, {kTheta.name, s[kMoonTheta]}};
}

ConfigRow moon_keys() {
  const auto size = [](const Size& setting, std::string_view keys, int64_t usual) {
    return spelled_twice(setting, keys, usual);
  };
  return within(kVisionKey, R"({"merge_kernel_size": [2, 2], "hidden_act": "gelu_pytorch_tanh"})",
                {size(kMoonLayers, "vt_num_hidden_layers num_hidden_layers", 27),
                 size(kMoonHidden, "vt_hidden_size hidden_size", 1152),
                 size(kMoonWidth, "vt_intermediate_size intermediate_size", 4304),
                 size(kMoonHeads, "vt_num_attention_heads num_attention_heads", 16),
                 size(kMoonPatch, "patch_size", 14),
                 size(kMoonRows, "init_pos_emb_height pos_emb_height", 64),
                 size(kMoonColumns, "init_pos_emb_width pos_emb_width", 64),
                 size(kMoonFrames, "init_pos_emb_time pos_emb_time", 4),
                 key(kMoonActivation, "hidden_act"),
                 {read_moon_theta, write_moon_theta},
                 {read_merged_patches, write_merged_patches}});
}

// Only the outer key ties the head, and in transformers it does so by default.
void read_outer_keys(const Json& config, Settings& s) {
  s.set(kTied, optional_value<bool>(config, kTied.name).value_or(!config.contains(kTied.name)));
  const auto own = optional_value<double>(config[kVisionKey], "projector_ln_eps");
  const auto outer = optional_value<double>(config, "projection_layer_norm_eps");
  if (own && outer && !same_value(*own, *outer)) {
    fail("'projector_ln_eps' is {} but 'projection_layer_norm_eps' is {}", *own, *outer);
  }
  s.set(kProjectorEps, own.value_or(outer.value_or(1e-5)));
}

void write_outer_keys(const Settings& s, Json& config) {
  config[kTied.name] = s[kTied];
  config["projection_hidden_size"] = s[kMoonHidden];
  config["projection_layer_norm_eps"] = config[kVisionKey]["projector_ln_eps"] = s[kProjectorEps];
  Json& text = config["text_config"];
  text.emplace("model_type", "deepseek_v3");
  // transformers' default names a layer that no release has, and that Megatron-Bridge would build.
  text["num_nextn_predict_layers"] = 0;
  text.erase("num_mtp_layers");
}

}  // namespace

ConfigRow kimi_outer_keys() {
  return all_of({moon_keys(), {read_outer_keys, write_outer_keys}, {read_tower_rope_type}});
}

std::string beyond_kimi_k25(const Json& config) {
  const auto is_other = [&](std::string_view part, std::string_view name, std::string_view words) {
    const Json* object = find_value(config, part);
    const Json* value = object == nullptr ? nullptr : find_value(*object, name);
    return value != nullptr && std::ranges::none_of(words_of(words), [&](std::string_view word) {
             return *value == Json(word);
           });
  };
  if (is_other("text_config", "model_type", "kimi_k2 deepseek_v3")) return "that language model";
  if (is_other(kVisionKey, "mm_projector_type", "patchmerger")) return "that mm_projector_type";
  return is_other(kVisionKey, "pos_emb_type", "divided_fixed") ? "that pos_emb_type" : "";
}

void add_kimi_tokens(const Json& config, Json& model) {
  const auto copy = [&](const Json& from, std::string_view name, std::string_view field) {
    const Json* value = find_value(from, name);
    if (value != nullptr && value->is_number_integer()) model[field] = *value;
  };
  for (const char* name : {"bos_token_id", "eos_token_id"}) copy(config["text_config"], name, name);
  for (const char* name : {"pad_token_id", "ignore_index"}) copy(config, name, name);
  for (const char* name : {"image_token_id", "media_placeholder_token_id"}) {
    copy(config, name, "image_token_id");
    copy(config, name, "media_placeholder_token_id");
  }
}

}  // namespace reloom::family
