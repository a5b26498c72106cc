#pragma once

#include "base/file.h"

namespace reloom {

// Whether a new folder of ours would have this one's owner, and could be given its group.
bool can_match_ownership(const fs::path& folder);

// Gives `to` the mode and ACLs of `from`, and its owner and group as far as we may. No one gains
// access by what cannot be copied. Does nothing if `from` is absent, or is a link.
void copy_access(const fs::path& from, const fs::path& to);

// Removes the ACLs that a folder has inherited from its parent.
void drop_acls(const fs::path& folder);

}  // namespace reloom
