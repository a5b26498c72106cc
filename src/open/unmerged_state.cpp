#include "open/unmerged_state.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/plain_names.h"
#include "adapters/settings.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "models/tensor_names.h"
#include "open/opening.h"
#include "open/saved_model.h"

namespace reloom {
namespace {

constexpr const char* kFactorsRule = "LoRA factors, which are merged";
constexpr std::string_view kAdapterBeside = "lora_adapter";
constexpr std::string_view kVerlsSettings = "lora_train_meta.json";

// Empty if nothing states the adapter's alpha.
fs::path settings_file(const fs::path& folder) {
  for (const fs::path& file :
       {folder / kAdapterBeside / kAdapterConfigFile, folder / kVerlsSettings}) {
    if (is_present(file)) return file;
  }
  return {};
}

std::optional<SavedModel> find_state(const fs::path& path) {
  std::optional<SavedModel> saved = find_saved_model(path);
  const bool is_state = saved && saved->form == SavedModel::Form::kListed;
  return is_state && !settings_file(saved->folder).empty() ? saved : std::nullopt;
}

// Those are all that verl lets a run choose, apart from the modules.
AdapterSettings verls_settings(const fs::path& file) {
  const Json stated = read_json_object(file);
  return in_context(file.string(), [&] {
    return adapter_settings({{"peft_type", "LORA"},
                             {"r", required_value<int64_t>(stated, "r")},
                             {"lora_alpha", required_value<double>(stated, "lora_alpha")},
                             {"target_modules", Json::array()}});
  });
}

bool is_trained_with_adapter(std::string_view name) {
  return is_adapters_own(name) || name.find(".modules_to_save.") != std::string_view::npos;
}

bool holds_factors(const Container& container) {
  return std::ranges::any_of(container, is_adapters_own, &Container::value_type::first);
}

// A module that was trained whole is there twice, and the frozen model has the original.
std::string frozen_name(std::string_view name) {
  std::vector<std::string> parts =
      name_parts(name.substr(name.find(kModelWrapper) + kModelWrapper.size()));
  std::erase_if(parts, [](const std::string& part) {
    return part == "base_layer" || part == "original_module" || part == "token_adapter";
  });
  return join(parts, ".");
}

}  // namespace

void keep_frozen_model(Container& container, Checkpoint& checkpoint) {
  const auto is_wrapped = [](const auto& entry) {
    return entry.first.find(kModelWrapper) != std::string::npos;
  };
  if (settings_file(checkpoint.path).empty() || !std::ranges::all_of(container, is_wrapped) ||
      !holds_factors(container)) {
    return;
  }
  Container frozen;
  for (auto& [name, tensor] : container) {
    if (is_trained_with_adapter(name)) {
      ++checkpoint.set_aside[kFactorsRule];
    } else if (!frozen.emplace(frozen_name(name), std::move(tensor)).second) {
      fail("{} holds the tensor {} under two names", checkpoint.path.string(), frozen_name(name));
    }
  }
  if (frozen.empty()) {
    fail("{} holds a LoRA and none of its base. Give the base model as the source, with --lora {}",
         checkpoint.path.string(), checkpoint.path.string());
  }
  container = std::move(frozen);
}

bool awaits_own_adapter(const Checkpoint& checkpoint) {
  return checkpoint.set_aside.contains(kFactorsRule);
}

bool holds_state_adapter(const fs::path& path) { return find_state(path).has_value(); }

std::optional<FittedAdapter> read_state_adapter(const Checkpoint& base, const fs::path& path) {
  const std::optional<SavedModel> saved = find_state(path);
  if (!saved) return std::nullopt;
  const fs::path& folder = saved->folder;
  const fs::path file = settings_file(folder);
  // People keep the export and delete ranks' files.
  const bool is_verls = file.filename() == kVerlsSettings;
  if (!is_verls && !saved->listed->lack(Listing(folder)).empty()) return std::nullopt;
  Checkpoint state;
  state.path = folder;
  Container tensors = read_listed(*saved, state);
  if (!holds_factors(tensors)) return std::nullopt;
  std::erase_if(tensors, [](const auto& entry) { return !is_trained_with_adapter(entry.first); });

  const AdapterSettings settings =
      is_verls ? verls_settings(file) : read_adapter_settings(file.parent_path());
  Checkpoint noted = base;
  if (folder != base.path) {
    for (std::string& note : saved->all_notes()) noted.notes.push_back(std::move(note));
  }
  FittedAdapter adapter =
      in_context(folder.string(), [&] { return fit_adapter(std::move(noted), settings, tensors); });
  // The tokenizer is looked for there.
  const fs::path home = is_verls ? folder / "huggingface" : file.parent_path();
  adapter.folder = is_folder(home) ? home : folder;
  adapter.inputs = std::move(state.inputs);
  adapter.inputs.push_back(file);
  return adapter;
}

}  // namespace reloom
