#include "checkpoint/lora/merge.h"

#include "checkpoint/automodel_run.h"
#include "checkpoint/folder.h"
#include "checkpoint/hub.h"
#include "checkpoint/lora/merged_source.h"
#include "checkpoint/lora/tying.h"
#include "containers/safetensors.h"

namespace reloom {
namespace {

fs::path find_adapter(const fs::path& path, std::vector<std::string>& notes) {
  if (!is_folder(path)) fail("{} is a file; give the adapter's folder", path.string());
  if (const auto saved = find_saved_model(path);
      saved && saved->form == SavedModel::Form::kAdapter) {
    if (!saved->reason.empty()) {
      notes.push_back(
          fmt::format("used the adapter {}, {}", saved->folder.string(), saved->reason));
    }
    return saved->folder;
  }
  if (is_present(path / kAdapterConfigFile)) return path;
  for (const std::string_view sign :
       {kTrackerFile, kTrainStateTrackerFile, kRunConfigFile, kDcpIndexFile}) {
    if (!is_present(path / sign)) continue;
    fail(
        "{} is a distributed checkpoint, not a PEFT adapter. If Megatron-Bridge trained an adapter "
        "there, export it with "
        "AutoBridge.from_hf_pretrained(MODEL).export_adapter_ckpt(CHECKPOINT, "
        "FOLDER)",
        path.string());
  }
  fail("{} has no {}, so it is not a PEFT adapter", path.string(), kAdapterConfigFile);
}

// Unties `checkpoint` if the changes need that.
Changes fit_changes(const AdapterSettings& settings, const Container& tensors,
                    Checkpoint& checkpoint) {
  if (!checkpoint.model().architecture().tied_embeddings) {
    return find_changes(settings, tensors, checkpoint);
  }
  Checkpoint apart = untied(checkpoint);
  Changes changes = find_changes(settings, tensors, apart);
  spread_over_tie(apart.model(), settings, changes);
  if (auto tied = retie(changes, apart.model(), checkpoint.model())) return std::move(*tied);
  checkpoint = std::move(apart);
  checkpoint.notes.emplace_back(
      "the adapter changes the tied embedding and head differently, so they are no longer tied");
  return changes;
}

}  // namespace

Checkpoint merge_adapter(Checkpoint base, const fs::path& adapter, const OpenOptions& options) {
  base.source->require_flawless();
  const fs::path folder = find_adapter(resolve_path_or_hub_id(adapter, options, false), base.notes);
  const AdapterSettings settings = read_adapter_settings(folder);
  const fs::path file = folder / kAdapterWeightsFile;
  if (!is_present(file) && is_present(folder / "adapter_model.bin")) {
    fail("{} holds adapter_model.bin, which is not supported; save the adapter as safetensors",
         folder.string());
  }
  const Container tensors = read_safetensors(open_blob(file)).tensors;
  const Changes changes =
      in_context(file.string(), [&] { return fit_changes(settings, tensors, base); });

  base.unmerged = base.source;
  base.source = merged_source(base.unmerged, changes);
  base.inputs.push_back(fs::absolute(file));
  base.inputs.push_back(fs::absolute(folder / kAdapterConfigFile));
  base.details["adapter"] = folder.string();
  return base;
}

}  // namespace reloom
