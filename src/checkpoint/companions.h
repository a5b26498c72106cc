#pragma once

#include <string_view>

#include "checkpoint/checkpoint.h"

namespace reloom {

// `name` is relative to a Hugging Face folder.
bool is_companion(std::string_view name);

// Adds those of `folder` that `companions` lacks. A tokenizer's files only work as a set, so they
// are taken from the first folder that has one.
void add_companions(const fs::path& folder, Companions& companions);

bool has_tokenizer(const Companions& companions);

}  // namespace reloom
