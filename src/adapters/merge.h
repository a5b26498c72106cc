#pragma once

#include "adapters/fitted_adapter.h"

namespace reloom {

// Its base, with the changes made as it is read.
Checkpoint merge_adapter(FittedAdapter adapter);

}  // namespace reloom
