#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "plan/plan.h"

namespace reloom {

class Runner;

// Every file of an output folder, by its path there.
struct FolderPlan {
  std::vector<PlannedFile> weights;
  std::map<std::string, std::string> small_files;
  std::map<std::string, BlobPtr> copies;
};

// Makes the subfolders that the weights go in.
void make_folders(const FolderPlan& plan, const fs::path& folder);
// All but the weights, in place of any that an earlier try left. It polls the runner, if given.
void write_small_files(const FolderPlan& plan, const fs::path& folder, bool flush,
                       const Runner* runner = nullptr);

}  // namespace reloom
