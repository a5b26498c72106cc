#pragma once

#include "checkpoint/checkpoint.h"

namespace reloom {

// Throws if an adapter lies with the checkpoint, or in the folder `given` for it, and the one that
// was `merged`, if any, is not among them.
void refuse_unmerged_adapter(const Checkpoint& checkpoint, const fs::path& given,
                             const fs::path& merged);

// Lets the tokenizer, chat template and stop tokens that an adapter was trained with win.
void take_adapters_tokenizer(const fs::path& adapter, Checkpoint& checkpoint);

}  // namespace reloom
