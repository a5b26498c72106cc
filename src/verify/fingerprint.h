#pragma once

#include "base/runner.h"
#include "reloom/reloom.h"
#include "source/checked_reader.h"

// Digests as docs/fingerprint.md defines them.
namespace reloom {

Fingerprint take_fingerprint(CheckedReader& reader, Runner& runner);

}  // namespace reloom
