#pragma once

#include <span>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "containers/container.h"
#include "layouts/megatron/settings.h"

// Finding a critic's or a reward model's head. Trainers often save the config of the language
// model that they started from, so the tensors' names decide, and the config is made to follow.
namespace reloom {

// Adds a value head that lies in a file of its own in `folder`, under TRL's names.
void add_head_file(const fs::path& folder, Container& container, Checkpoint& checkpoint);

// Some versions of NeMo-RL keep that file beside a Megatron iteration.
void add_nemo_rl_head(const fs::path& iteration, Container& container, Checkpoint& checkpoint);

// Whether a Hugging Face name is that of some trainer's head, known or not.
bool is_head_tensor(std::string_view name);

// Why the model has to be carried, if its head is of no known form. Otherwise empty.
std::string reason_to_carry_head(const Container& container);

// For clean Hugging Face names, and a config that has a family. It may rename the head's tensors.
void fit_head(Json& config, Container& container, Checkpoint& checkpoint, bool tolerant);

// LLaMA-Factory and TRL save a LoRA with the value head in a file beside it. Empty if it has none.
Container value_head_of(const fs::path& adapter, Checkpoint& checkpoint);
void take_value_head_of(const fs::path& adapter, Checkpoint& checkpoint);

// The same for a Megatron model's tensors. It may be called again.
void fit_megatron_head(std::span<const StatedSettings> trainer, Json& config, Container& tensors,
                       Checkpoint& checkpoint);

}  // namespace reloom
