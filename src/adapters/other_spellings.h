#pragma once

#include <functional>
#include <set>
#include <string>

#include "layouts/layout.h"

namespace reloom {

using ModuleNames = std::set<std::string, std::less<>>;

// The matrices of `usual` as Unsloth, Tinker and the engines' adapters name and cut them. It has
// only those forms that some of the `unplaced` modules are in.
Layout other_spellings(const Model& model, const Layout& usual, const ModuleNames& unplaced);

// Whether it is one matrix of all the experts, with factors of three axes, as Tinker has them.
bool is_stack_of_modules(const StoredTensor& tensor);

}  // namespace reloom
