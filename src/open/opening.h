#pragma once

#include <functional>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "layouts/megatron/settings.h"
#include "open/saved_model.h"

namespace reloom {

// What the openers of each layout share.

// What the user supplied beside the checkpoint.
struct Supplied {
  std::optional<StatedSettings> config;
  fs::path folder;  // Where the config's tokenizer may be. Empty if a lone file was given.
  Prefer prefer = Prefer::kNeither;
  bool tolerant = false;
  bool carry = false;
  // Set if the config was given as a folder or a hub id. It opens that model's weights, which a hub
  // id downloads only then, and gives nothing if there are none.
  std::function<std::optional<Checkpoint>()> base;

  // Those of the weights in `folder`, as far as they are at hand.
  [[nodiscard]] std::vector<std::string> tensor_names() const;

  // A checkpoint's own folders and this one, in order of preference.
  [[nodiscard]] std::vector<fs::path> beside(std::vector<fs::path> own) const {
    own.insert(prefer == Prefer::kConfig ? own.begin() : own.end(), folder);
    return own;
  }
};

Supplied read_supplied(const OpenOptions& options);

// With a config from memory, if there is one, as the supplied one.
Checkpoint open_checkpoint(const fs::path& path, const OpenOptions& options,
                           const std::optional<StatedSettings>& config);

// Empty if the folder has no config.json.
std::optional<StatedSettings> read_config_in(const fs::path& folder);

// One Hugging Face config from the checkpoint's own and the supplied one, which may be partial.
// They must agree on whatever changes the logits, unless the user preferred one.
std::optional<StatedSettings> merge_configs(const std::optional<StatedSettings>& own,
                                            const Supplied& supplied,
                                            std::vector<std::string>& notes);

// Sets the checkpoint's source, config and inputs.
void bind_checkpoint(Checkpoint& checkpoint, std::shared_ptr<const Model> model, const Json& config,
                     const Layout& layout, Container container, bool tolerant);

// Takes out of a container with Hugging Face's names what a named rule says is no weight.
void set_aside_non_weights(Container& container, Checkpoint& checkpoint);

// Hugging Face, OpenAI and HookedTransformer folders.
bool is_safetensors_folder(const fs::path& folder);
// False also for an index that was left behind when one whole file replaced its shards.
bool has_current_index(const fs::path& folder);
// The files that the index lists or, without one, those that are named as a model's.
Container read_safetensors_folder(const fs::path& folder);
// Why the files cannot be whole, or nothing.
std::string lack_in_safetensors_folder(const fs::path& folder);
// False also where only an index or Git LFS pointers were fetched.
bool has_fetched_weights(const fs::path& folder);
// If the user `named` the file of weights or the index, other weights beside it are no error.
Checkpoint open_safetensors_folder(const fs::path& folder, const Supplied& supplied,
                                   bool named = false);

// A trainer's state dict. Empty if it is a distributed checkpoint with other names than Hugging
// Face's.
std::optional<Checkpoint> open_save(const SavedModel& saved, const Supplied& supplied);

// Of a SaveForm. An unfinished one is an error.
Container read_listed(const SavedModel& saved, Checkpoint& checkpoint);

// For an export that lies in a trainer's save.
void note_training_state(const SavedModel& saved, Checkpoint& checkpoint);

Checkpoint open_megatron(const SavedModel& saved, const Supplied& supplied);

}  // namespace reloom
