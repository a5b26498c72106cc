#pragma once

#include "checkpoint/destination.h"

// Moves finished output from a stage to its destination, with only mkdir and rename, which work on
// NFS. A stage is a folder on the same file system that holds the output, and shows how far the
// move has come.
namespace reloom {

void prepare_stage(const fs::path& stage, const Destination& destination);
fs::path output_of(const fs::path& stage);

// The files must be flushed already. An earlier checkpoint ends up in the stage. After an error,
// all is put back if it can be.
void publish_stage(const fs::path& stage, const Destination& destination, bool flush);

// Then the stage may hold the only copy of an earlier checkpoint. True if in doubt.
bool holds_replaced(const fs::path& stage);
// Whether the destination has been touched.
bool publishing_has_begun(const fs::path& stage);
// Completes that, if so.
bool complete_publishing(const fs::path& stage, const fs::path& destination, bool flush);

}  // namespace reloom
