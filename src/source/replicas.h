#pragma once

#include "base/runner.h"
#include "source/checked_reader.h"

namespace reloom {

// Throws if a second copy of some values, such as a stored tied head, differs from the first.
void check_replicas(CheckedReader& reader, Runner& runner);

}  // namespace reloom
