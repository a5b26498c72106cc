#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "reloom/options.h"

namespace reloom {

// `path` if it exists. Otherwise it must be a hub id, `owner/name` or `owner/name@revision`, and
// the result is its downloaded or cached folder.
fs::path resolve_path_or_hub_id(const fs::path& path, const OpenOptions& options, bool weights);

// Whether a canonical path is a file of a hub cache: a repository's own, or one that all share.
bool is_hub_blob(const fs::path& path);

// Whether the folder is one revision of a repository in a hub cache.
bool is_hub_snapshot(const fs::path& folder);

// The repository's files that such a folder lacks. Only newer clients keep a list of them.
std::vector<std::string> unfetched_files(const fs::path& folder);

}  // namespace reloom
