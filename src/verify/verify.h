#pragma once

#include "plan/source.h"
#include "reloom/reloom.h"

namespace reloom {

Verdict verify_sources(const Source& first, const Source& second, const RunOptions& run);

}  // namespace reloom
