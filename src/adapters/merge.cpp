#include "adapters/merge.h"

#include <utility>

#include "adapters/merged_source.h"

namespace reloom {

Checkpoint merge_adapter(FittedAdapter adapter) {
  Checkpoint merged = std::move(adapter.base);
  merged.unmerged = merged.source;
  merged.source = merged_source(merged.unmerged, adapter.changes);
  for (const fs::path& file : adapter.inputs) merged.inputs.push_back(fs::absolute(file));
  merged.details["adapter"] = adapter.folder.string();
  return merged;
}

}  // namespace reloom
