#pragma once

#include <map>
#include <string>
#include <vector>

#include "publish/folder_plan.h"

// What --overwrite may do to the checkpoint in a folder.
namespace reloom {

// The names in it, less what a file system or Reloom itself put there.
std::vector<std::string> contents_of(const fs::path& folder);

// Whether its checkpoint has one. Where the output has none, that is kept or the save is refused.
bool holds_tokenizer(const fs::path& folder);

// The files that are neither weights nor replaced by the plan's, each with its place in the output.
// Throws if one is no part of the checkpoint, or may not fit the new model.
std::map<std::string, std::string> files_to_keep(const fs::path& folder, const FolderPlan& plan);

// Gives the finished `output` those files, and the access rights of the ones that it replaces.
void inherit_from(const fs::path& folder, const FolderPlan& plan, const fs::path& output,
                  bool flush);

}  // namespace reloom
