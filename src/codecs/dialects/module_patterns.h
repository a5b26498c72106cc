#pragma once

#include <span>
#include <string>
#include <vector>

namespace reloom {

// A few of compressed-tensors' targets, names or "re:" expressions, that match all of `wanted` and
// none of `others`. Loaders put a model under another root, and fuse or rename what is inside a
// tower or an attention, so each takes the largest branch that it can, under any root.
std::vector<std::string> module_patterns(std::span<const std::string> wanted,
                                         std::span<const std::string> others);

}  // namespace reloom
