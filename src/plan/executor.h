#pragma once

#include <filesystem>
#include <span>

#include "base/runner.h"
#include "plan/checked_reader.h"
#include "plan/losses.h"
#include "plan/plan.h"

namespace reloom {

// Both return only when all that they read has passed its CRC.

// Creates the files in `folder`, whose subfolders must exist.
Losses write_planned_files(CheckedReader& reader, std::span<const PlannedFile> files,
                           std::span<const Task> tasks, const std::filesystem::path& folder,
                           bool flush, Runner& runner, CheckedReader* base = nullptr);

// Fills `out` with the whole tensor, and for codes that are encoded, `scales` with theirs.
void read_tensor(CheckedReader& reader, const OutputTensor& tensor, std::byte* out, Runner& runner,
                 std::byte* scales = nullptr);

}  // namespace reloom
