#include "open/open_adapter.h"

#include <array>
#include <optional>
#include <utility>

#include "checkpoint/folder.h"
#include "open/bridge_adapter.h"
#include "open/peft_folder.h"
#include "open/saved_model.h"
#include "open/unmerged_state.h"

namespace reloom {
namespace {

// Empty if `path` is not of its form.
using AdapterReader = std::optional<FittedAdapter> (*)(const Checkpoint& base,
                                                       const fs::path& path);

// A trainer's own save comes before the export beside it, which can be inexact or empty.
constexpr auto kReaders =
    std::to_array<AdapterReader>({read_bridge_adapter, read_state_adapter, read_peft_adapter});

}  // namespace

bool holds_adapter(const fs::path& folder) {
  return holds_bridge_adapter(folder) || holds_state_adapter(folder) || holds_peft_adapter(folder);
}

FittedAdapter open_adapter(const Checkpoint& base, const fs::path& path) {
  if (!is_folder(path)) fail("{} is a file; give the adapter's folder", path.string());
  for (const AdapterReader read : kReaders) {
    if (auto adapter = read(base, path)) return std::move(*adapter);
  }
  if (const auto saved = find_saved_model(path);
      saved && saved->folder.filename() == "pytorch_model_fsdp_0") {
    fail(
        "{} has no {}, and nothing else states a LoRA's alpha. Trainer leaves it out of sharded "
        "saves; write it there with the LoraConfig's save_pretrained",
        saved->folder.parent_path().string(), kAdapterConfigFile);
  }
  for (const std::string_view sign :
       {kTrackerFile, kTrainStateTrackerFile, kRunConfigFile, kDcpIndexFile}) {
    if (!is_present(path / sign)) continue;
    fail("{} is a distributed checkpoint, but holds no adapter of Megatron-Bridge's",
         path.string());
  }
  fail("{} has no {}, so it is not a PEFT adapter", path.string(), kAdapterConfigFile);
}

}  // namespace reloom
