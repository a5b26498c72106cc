#pragma once

#include <span>

#include "base/runner.h"
#include "plan/journal.h"
#include "plan/peaks.h"
#include "plan/plan.h"
#include "source/checked_reader.h"

namespace reloom {

class KeptTeam;

struct Writing {
  std::span<const PlannedFile> files;
  std::span<const Task> tasks;  // All those of some of the files.
  fs::path folder;              // Its subfolders must exist.
  bool flush = true;
  const Source* base = nullptr;  // As for an Encoder.
  Journal* journal = nullptr;    // What it holds is skipped, and what is written is added to it.
};

struct Written {
  Losses losses;
  int64_t bytes = 0;
  int64_t skipped_bytes = 0;
};

// They return only when all that they read has passed its CRC.

Written write_planned_files(CheckedReader& reader, const Writing& writing, Runner& runner);

// Fills `out` with the whole of a tensor that is not encoded.
void read_tensor(CheckedReader& reader, const OutputTensor& tensor, std::byte* out, Runner& runner,
                 KeptTeam* kept = nullptr);

// Fills all the planes of one that is. `peaks` is of the list that `first_plane` is in.
void encode_tensor(CheckedReader& reader, const OutputTensor& first_plane,
                   std::span<std::byte* const> planes, Peaks& peaks, Runner& runner,
                   KeptTeam* kept = nullptr);

}  // namespace reloom
