#pragma once

#include <span>
#include <string_view>

#include "checkpoint/checkpoint.h"

namespace reloom {

// `name` is relative to a Hugging Face folder.
bool is_companion(std::string_view name);
// A config's `auto_map` names these. They are copied and never run.
bool is_custom_code(std::string_view name);

// Takes each thing from the first of `folders` that has it. A tokenizer's files only work as a set,
// and so do chat templates, so neither is mixed. Also adds to the checkpoint's inputs and notes.
void add_companions(std::span<const fs::path> folders, Checkpoint& checkpoint);

bool has_tokenizer(const Companions& companions);

// The highest id among the tokens that were added to the tokenizer, or -1.
int64_t highest_added_token(const Companions& companions);

}  // namespace reloom
