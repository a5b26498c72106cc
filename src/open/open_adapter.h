#pragma once

#include "adapters/fitted_adapter.h"

namespace reloom {

// The adapter that `path` holds, in whatever form, from its own folder or its run's.
FittedAdapter open_adapter(const Checkpoint& base, const fs::path& path);

// Whether that would find one in the folder.
bool holds_adapter(const fs::path& folder);

}  // namespace reloom
