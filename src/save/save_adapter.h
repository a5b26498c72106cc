#pragma once

#include "adapters/lone_adapter.h"
#include "reloom/reloom.h"

namespace reloom {

// Writes the adapter, unmerged, as the loader that `target.layout` names wants it.
SaveReport save_adapter(const LoneAdapter& adapter, const fs::path& path, const Target& target,
                        const SaveOptions& options, const RunOptions& run);

}  // namespace reloom
