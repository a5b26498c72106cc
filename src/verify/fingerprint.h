#pragma once

#include "base/runner.h"
#include "plan/checked_reader.h"
#include "reloom/reloom.h"

// Digests as docs/fingerprint.md defines them.
namespace reloom {

Fingerprint take_fingerprint(CheckedReader& reader, Runner& runner);

// A region's share of its parameter's digest. The shares of regions that tile the parameter add up
// to the digest, wrapping. Replicas are not checked.
std::uint64_t digest_region(CheckedReader& reader, size_t parameter, const Region& region,
                            Runner& runner);

}  // namespace reloom
