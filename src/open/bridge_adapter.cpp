#include "open/bridge_adapter.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "adapters/megatron_changes.h"
#include "adapters/megatron_matrices.h"
#include "adapters/settings.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "containers/dcp.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/settings.h"
#include "layouts/megatron/yaml.h"
#include "open/saved_model.h"
#include "open/skyrl_adapter.h"

namespace reloom {
namespace {

bool is_model_key(std::string_view key) { return megatron_set_aside_rule(key).empty(); }

bool is_bridge_factor(std::string_view key) {
  return key.find(kBridgeAdapter) != std::string_view::npos && key.ends_with(".linear_in.weight") &&
         is_model_key(key);
}

// verl saves no run_config.yaml, but the model's fields and an export whose config has the alpha.
void read_verl_settings(const SavedModel& saved, BridgeSettings& settings,
                        std::vector<fs::path>& inputs) {
  for (const fs::path& folder : folders_around(saved)) {
    if (const fs::path file = folder / "transformer_config.json"; is_present(file)) {
      settings.model = read_json_object(inputs.emplace_back(file));
    }
    if (const fs::path file = folder / "adapter" / kAdapterConfigFile; is_present(file)) {
      const Json exported = read_json_object(inputs.emplace_back(file));
      settings.alpha =
          in_context(file.string(), [&] { return required_value<double>(exported, "lora_alpha"); });
    }
  }
}

void read_run_settings(const Checkpoint& base, BridgeSettings& settings) {
  const std::string text = read_file(settings.file, 16 * kMiB);  // It lists every factor.
  const Json run = in_context(settings.file, [&] { return parse_yaml(text); });
  if (const Json* peft = find_value(run, "peft")) {
    in_context(settings.file, [&] { settings.read_peft(*peft); });
  }
  if (find_value(run, "model") == nullptr) return;
  Json fields = settings_from_run_config(text, settings.file).values;
  fields.erase("peft");
  // A file that the user wrote states only what was asked for.
  if (fields.contains("_target_")) {
    in_context(settings.file, [&] { check_live_settings(fields, *base.config); });
  }
  // As they were written, since those leave out what bears only on a model in memory.
  const Json& stated = run["model"];
  settings.model.update(stated);
  if (const Json* inner = find_value(stated, "transformer");
      inner != nullptr && inner->is_object()) {
    settings.model.update(*inner);
  }
  settings.model.update(fields);
}

BridgeSettings read_bridge_settings(const Checkpoint& base, const SavedModel& saved,
                                    std::vector<fs::path>& inputs) {
  BridgeSettings settings;
  settings.file = saved.folder / kRunConfigFile;
  read_verl_settings(saved, settings, inputs);
  if (is_present(settings.file)) {
    read_run_settings(base, settings);
    inputs.emplace_back(settings.file);
  }
  if (settings.alpha == 0) {
    settings.fail_unstated("peft", "alpha", "the adapter's scale depends on its alpha");
  }
  return settings;
}

bool is_bridge_adapter(const SavedModel& saved) {
  if (holds_skyrl_adapter(saved.folder)) return true;
  const bool indexed =
      saved.form == SavedModel::Form::kMegatron && is_present(saved.folder / kDcpIndexFile);
  return indexed && std::ranges::any_of(
                        read_dcp(saved.folder, [](std::string_view) { return false; }).unwanted,
                        is_bridge_factor);
}

}  // namespace

bool holds_bridge_adapter(const fs::path& path) {
  const std::optional<SavedModel> saved = find_saved_model(path);
  return saved && is_bridge_adapter(*saved);
}

std::optional<FittedAdapter> read_bridge_adapter(const Checkpoint& base, const fs::path& path) {
  const std::optional<SavedModel> saved = find_saved_model(path);
  if (!saved || !is_bridge_adapter(*saved)) return std::nullopt;
  std::ignore = base.model().family("an adapter of Megatron-Bridge's");
  std::vector<fs::path> inputs;
  const BridgeSettings settings = read_bridge_settings(base, *saved, inputs);
  Container tensors = holds_skyrl_adapter(saved->folder)
                          ? join_skyrl_adapter(saved->folder, base.model())
                          : read_dcp(saved->folder, is_model_key).tensors;
  // A config alone need not show those layers, and transformers saves a model without them.
  const bool drops_mtp =
      base.model().layers(Tower::kMtp) == 0 &&
      std::erase_if(tensors, [](const auto& entry) { return is_mtp_key(entry.first); }) > 0;
  FittedAdapter adapter = in_context(saved->folder.string(),
                                     [&] { return fit_bridge_adapter(base, settings, tensors); });
  std::vector<std::string> notes = saved->all_notes();
  if (drops_mtp) {
    notes.emplace_back("the base has no multi-token prediction, so its adapters are left out");
  }
  adapter.base.notes.insert(adapter.base.notes.end(), notes.begin(), notes.end());
  adapter.folder = saved->folder;
  std::set<std::string> files;
  for (const auto& [key, tensor] : tensors) {
    for (const Chunk& chunk : tensor.chunks) files.insert(chunk.blob->name());
  }
  adapter.inputs = std::move(inputs);
  adapter.inputs.insert(adapter.inputs.end(), files.begin(), files.end());
  return adapter;
}

void refuse_bridge_adapter(const fs::path& folder, const Container& tensors) {
  if (std::ranges::none_of(tensors, is_bridge_factor, &Container::value_type::first) &&
      !holds_skyrl_adapter(folder)) {
    return;
  }
  fail(
      "{0} holds an adapter of Megatron-Bridge's, not a model. To merge it, run `reloom convert "
      "BASE OUT --to hf --lora {1}`; to convert it, `reloom convert {1} OUT --to peft --config "
      "BASE`",
      folder.string(), shell_quote(folder.string()));
}

}  // namespace reloom
