#include "open/peft_folder.h"

#include <string>
#include <vector>

#include "checkpoint/folder.h"
#include "containers/safetensors.h"
#include "open/saved_model.h"

namespace reloom {
namespace {

std::optional<fs::path> find_adapter(const fs::path& path, std::vector<std::string>& notes) {
  if (const auto saved = find_saved_model(path);
      saved && saved->form == SavedModel::Form::kAdapter) {
    if (!saved->reason.empty()) {
      notes.push_back(
          fmt::format("used the adapter {}, {}", saved->folder.string(), saved->reason));
    }
    notes.insert(notes.end(), saved->notes.begin(), saved->notes.end());
    return saved->folder;
  }
  if (is_present(path / kAdapterConfigFile)) return path;
  return std::nullopt;
}

}  // namespace

std::optional<FittedAdapter> read_peft_adapter(const Checkpoint& base, const fs::path& path) {
  Checkpoint noted = base;
  const std::optional<fs::path> folder = find_adapter(path, noted.notes);
  if (!folder) return std::nullopt;
  const AdapterSettings settings = read_adapter_settings(*folder);
  const fs::path file = *folder / kAdapterWeightsFile;
  if (!is_present(file) && is_present(*folder / "adapter_model.bin")) {
    fail("{} holds adapter_model.bin, which is not supported; save the adapter as safetensors",
         folder->string());
  }
  const Container tensors = read_safetensors(open_blob(file)).tensors;
  FittedAdapter adapter =
      in_context(file.string(), [&] { return fit_adapter(noted, settings, tensors); });
  adapter.folder = *folder;
  adapter.inputs = {file, *folder / kAdapterConfigFile};
  return adapter;
}

}  // namespace reloom
