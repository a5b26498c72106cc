#pragma once

#include "base/runner.h"
#include "plan/checked_reader.h"
#include "reloom/reloom.h"

// Digests as docs/fingerprint.md defines them.
namespace reloom {

Fingerprint take_fingerprint(CheckedReader& reader, Runner& runner);

}  // namespace reloom
