#pragma once

#include <optional>

#include "adapters/fitted_adapter.h"

namespace reloom {

bool holds_peft_adapter(const fs::path& path);

// From a folder with PEFT's adapter_config.json, or a run that saves such folders.
std::optional<FittedAdapter> read_peft_adapter(const Checkpoint& base, const fs::path& path);

}  // namespace reloom
