#pragma once

#include "adapters/settings.h"
#include "containers/container.h"

namespace reloom {

// If these plain names are those of an adapter that Tinker trained, gives its head the usual name,
// and notes that its "all-linear" stands for whatever the user chose.
void rename_tinkers_modules(Container& tensors, AdapterSettings& settings);

}  // namespace reloom
