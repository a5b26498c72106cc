#pragma once

#include <string>

#include "checkpoint/checkpoint.h"
#include "publish/folder_plan.h"
#include "reloom/options.h"

// A recipe is JSON that states all that decides an output's bytes. Runs share work only if theirs
// are the same.
namespace reloom {

// Whether the weights are all in files, so that a change to them shows.
bool has_recipe(const Checkpoint& checkpoint);

// `base` and `release` may be null.
std::string write_recipe(const Checkpoint& checkpoint, const Checkpoint* base,
                         const Checkpoint* release, const Target& target,
                         const SaveOptions& options, const FolderPlan& plan);

// What has changed, as a clause. Empty if nothing has.
std::string recipe_change(const std::string& earlier, const std::string& now);

}  // namespace reloom
