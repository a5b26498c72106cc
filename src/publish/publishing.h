#pragma once

#include "publish/destination.h"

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
// Whether the destination may have been touched.
bool publishing_has_begun(const fs::path& stage);

enum class Publishing : std::uint8_t {
  kUndone,     // The output is in the stage, and the destination is as it was.
  kComplete,   // The destination holds the output.
  kOvertaken,  // It did, but has been changed since.
};
// After an interruption. Unless all the output had arrived, it puts everything back. It never
// deletes, and moves no file that it did not put there.
Publishing undo_publishing(const fs::path& stage, const fs::path& destination, bool flush);

// Of the names, sizes and times of all the files in a folder, but for Reloom's own.
std::uint32_t digest_of_files(const fs::path& path);
// As is_present, but a failure to look is an error and does not pass for absence.
bool is_there(const fs::path& path);

}  // namespace reloom
