#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <string>

#include "base/json.h"
#include "checkpoint/companions.h"
#include "checkpoint/file_kinds.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "models/carried.h"
#include "save/arrangement.h"
#include "save/like.h"

namespace reloom {
namespace {

constexpr std::string_view kSettingsKey = "quantization_config";
// Where each program lists the modules that it is not to load as quantized.
constexpr std::array kExceptionKeys = {"ignore", "modules_to_not_convert", "ignored_layers",
                                       "exclude_modules"};

void add_exceptions(std::span<const std::string> modules, Json& settings) {
  const auto is_list = [&](const char* key) {
    const Json* list = find_value(settings, key);
    return list != nullptr && list->is_array();
  };
  if (modules.empty() || !settings.is_object() || settings.empty()) return;
  if (settings.contains("quant_algo") && !settings.contains("config_groups")) {
    if (!is_list("ignore") && !is_list("exclude_modules"))
      settings["exclude_modules"] = Json::array();
  } else if (settings.contains("config_groups")) {
    if (!is_list("ignore")) settings["ignore"] = Json::array();
  } else if (!is_list("modules_to_not_convert")) {
    // Without a list, transformers passes over the head.
    settings["modules_to_not_convert"] = Json::array({"lm_head"});
  }
  for (const char* key : kExceptionKeys) {
    if (!is_list(key)) continue;
    std::set<Json> listed(settings[key].begin(), settings[key].end());
    for (const std::string& module : modules) {
      if (listed.insert(module).second) settings[key].push_back(module);
    }
  }
}

// Calls `visit` with the config and each nested one, and their counterparts in the release's.
template <typename Visit>
void visit_parts(const Json& released, Json& config, const Visit& visit) {
  visit(released, config);
  for (const auto& item : config.items()) {
    const Json* theirs = find_value(released, item.key());
    if (item.key().ends_with("_config") && item.key() != kSettingsKey && theirs != nullptr &&
        theirs->is_object() && item.value().is_object()) {
      visit_parts(*theirs, item.value(), visit);
    }
  }
}

const Json* stated_dtype(const Json& config) {
  const Json* stated = find_value(config, "dtype");
  return stated != nullptr ? stated : find_value(config, "torch_dtype");
}

void take_dtype(const Json& released, Json& config) {
  const Json* stated = stated_dtype(released);
  if (stated == nullptr) return;
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key) || released.contains(key)) config[key] = *stated;
  }
}

// Whether the release's list goes on past the last layer, as DeepSeek-V4's compress_ratios does.
bool lists_more_layers(const Json& released, const Json& config, const std::string& key) {
  const Json* ours = find_value(config, key);
  const Json* depth = find_value(config, "num_hidden_layers");
  return ours != nullptr && depth != nullptr && ours->is_array() && *depth == ours->size() &&
         released.is_array() && released.size() > ours->size() &&
         std::equal(ours->begin(), ours->end(), released.begin());
}

void take_mtp_settings(const Json& released, Json& config) {
  for (const auto& item : released.items()) {
    const std::string& key = item.key();
    if (key.find("mtp") != std::string::npos || key.find("nextn") != std::string::npos ||
        lists_more_layers(item.value(), config, key)) {
      config[key] = item.value();
    }
  }
}

}  // namespace

Json Likeness::config(const Checkpoint& checkpoint, const Layout& layout) const {
  Json config = *checkpoint.config;
  const Json& released = *config_;
  if (!checkpoint.model().is_carried()) {
    require_towers(checkpoint.model());
    write_mtp_count(checkpoint.model(), layout, config);
  }
  write_dtype(info(main_dtype(*source_)).torch, config);
  take_quantization(released, config);
  visit_parts(released, config, [&](const Json& theirs, Json& part) {
    take_dtype(theirs, part);
    if (copies_mtp_) take_mtp_settings(theirs, part);
    // DeepSeek-V4 states its experts' encoding apart.
    part.erase("expert_dtype");
    if (const Json* experts = find_value(theirs, "expert_dtype")) part["expert_dtype"] = *experts;
    if (part.contains(kSettingsKey)) add_exceptions(new_modules_, part[kSettingsKey]);
  });
  return config;
}

Companions Likeness::companions(const Checkpoint& checkpoint) const {
  Companions files = checkpoint.companions;
  std::erase_if(files, [](const auto& file) { return describes_encoding(file.first); });
  for (const auto& [name, blob] : encoding_files_) {
    files[name] = blob;
    if (new_modules_.empty()) continue;
    Json settings = read_settings(files, name);
    if (settings.contains("quantization")) {
      add_exceptions(new_modules_, settings["quantization"]);
    } else if (settings.contains("quant_method") || settings.contains("quant_algo")) {
      add_exceptions(new_modules_, settings);
    }
    files[name] = string_blob(blob->name(), json_text(settings));
  }
  return files;
}

}  // namespace reloom
