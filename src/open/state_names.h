#pragma once

#include <string_view>

#include "open/opening.h"

// A state dict's names, as wrappers and trainers leave them.
namespace reloom {

// Each costs a pass, and no trainer nests more.
constexpr int kMostPrefixes = 4;

bool all_start_with(const Container& container, std::string_view prefix);
// Only if all the names have it.
bool remove_prefix(Container& container, std::string_view prefix);

// Removes what torch's wrappers add to names. PEFT's wrapper is an error.
void remove_wrappers(Container& container, Checkpoint& checkpoint);

// Throws for what training leaves in place of weights: an unmerged LoRA, or ungathered tensors.
void refuse_unfinished_weights(const Container& container, const Json& config);

// Both of those, for a family. Also removes or adds a prefix, until the final norm has its name.
void fit_names(const Settings& settings, const StatedSettings& config, Container& container,
               Checkpoint& checkpoint);

}  // namespace reloom
