#include "open/megatron_run.h"

#include "checkpoint/folder.h"
#include "open/verl_megatron.h"

namespace reloom {

MegatronIteration iteration_of(const SavedModel& saved) {
  MegatronIteration iteration{saved.folder};
  const fs::path folder = fs::weakly_canonical(saved.folder);
  const fs::path root = folder.parent_path();
  iteration.tokenizer_folders = {saved.folder / "tokenizer"};
  if (root.filename() == "weights") {
    iteration.tokenizer_folders.push_back(root.parent_path() / "tokenizer");
  }
  iteration.config_folders = {saved.folder / kCarriedFolder, saved.folder};
  for (const fs::path& place : verl_config_folders(saved.folder))
    iteration.config_folders.push_back(place);
  // A run that saves into the root that it started from has its starting point beside it.
  if (numbered(folder.filename().string(), "iter_")) {
    iteration.config_folders.push_back(root / "release" / kCarriedFolder);
    iteration.config_folders.push_back(root / "iter_0000000" / kCarriedFolder);
  }
  return iteration;
}

}  // namespace reloom
