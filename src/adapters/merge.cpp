#include "adapters/merge.h"

#include "adapters/carried_tying.h"
#include "adapters/merged_source.h"
#include "adapters/tying.h"
#include "checkpoint/folder.h"
#include "containers/safetensors.h"

namespace reloom {
namespace {

// Unties `checkpoint` if the changes need that.
Changes fit_changes(const AdapterSettings& settings, const Container& tensors,
                    Checkpoint& checkpoint) {
  if (checkpoint.model().is_carried()) return fit_carried_changes(settings, tensors, checkpoint);
  if (!checkpoint.model().is_tied()) {
    return find_changes(settings, tensors, checkpoint);
  }
  Checkpoint apart = untied(checkpoint);
  Changes changes = find_changes(settings, tensors, apart);
  spread_over_tie(apart.model().embedding(), apart.model().head(), settings, changes);
  if (auto tied = retie(changes, apart.model(), checkpoint.model())) return std::move(*tied);
  checkpoint = std::move(apart);
  checkpoint.notes.emplace_back(kUntiedNote);
  return changes;
}

}  // namespace

Checkpoint merge_adapter(Checkpoint base, const fs::path& folder) {
  base.source->require_flawless();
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
