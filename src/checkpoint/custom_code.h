#pragma once

#include <set>
#include <string>

#include "base/file.h"

namespace reloom {

// The files in `folder` that its custom code needs: the modules that an `auto_map` names, those
// that they import, and the vocabularies that they name. `names` are the files at its top. Nothing
// is run.
std::set<std::string> files_of_custom_code(const fs::path& folder,
                                           const std::set<std::string>& names);

}  // namespace reloom
