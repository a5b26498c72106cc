#pragma once

#include "base/runner.h"
#include "save/save.h"

namespace reloom {

// A save that has been planned.
struct SaveJob {
  const Source& source;
  const Source* base;  // What the update that is being quantized is measured from, if anything.
  const FolderPlan& plan;
  std::vector<fs::path> inputs;
  const SaveOptions& options;
  Runner& runner;
  SaveReport& report;  // Its path is the destination. It is added to.
};

// Leaves nothing behind unless it succeeds.
void write_once(const SaveJob& job);

// Journals its work, and leaves it for a later run if it is interrupted.
void write_resumably(const SaveJob& job, std::string recipe, SaveStep step);

}  // namespace reloom
