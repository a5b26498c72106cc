#pragma once

#include <span>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "checkpoint/file_kinds.h"

namespace reloom {

// Takes each thing from the first of `folders` that has it. Also adds to the checkpoint's inputs,
// its notes and what it leaves behind. `as_stored` is a folder whose tensors move undecoded, so
// that its files about their encoding travel too.
void add_companions(std::span<const fs::path> folders, Checkpoint& checkpoint,
                    const fs::path& as_stored = {});

// A tokenizer's files only work as a set, and so do chat templates, so neither is mixed.
void add_missing(Companions offered, Companions& companions);

bool has_tokenizer(const Companions& companions);

// The files of templates or, if there are none, those in tokenizer_config.json as files.
Companions chat_templates(const Companions& companions);

// The object in a JSON file. Null if there is no such file.
Json read_settings(const Companions& companions, std::string_view name);

// The list in tokenizer.json.
Json added_tokens(const Companions& companions);
// The highest id among the tokens that were added to the tokenizer, or -1.
int64_t highest_added_token(const Companions& companions);

}  // namespace reloom
