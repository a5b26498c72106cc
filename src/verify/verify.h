#pragma once

#include "plan/source.h"
#include "reloom/reloom.h"

namespace reloom {

Verdict verify_pair(const Source& first, const Source& second, const VerifyOptions& options,
                    const RunOptions& run);

Verdict verify_alone(const Source& source, const VerifyOptions& options, const RunOptions& run);

}  // namespace reloom
