#pragma once

#include "adapters/lone_adapter.h"

namespace reloom {

// Fits the adapter at `path` to the model that `options.config` describes. It downloads no weights.
LoneAdapter open_lone_adapter(const fs::path& path, const OpenOptions& options);

// Whether a path or a hub id leads to an adapter. False in case of doubt.
bool names_adapter(const fs::path& path, const OpenOptions& options);

}  // namespace reloom
