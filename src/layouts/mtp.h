#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "layouts/resolver.h"

namespace reloom {

// Multi-token prediction (MTP) layers. Trainers often drop them and leave the config as it was, so
// the tensors decide whether a checkpoint has them, and the config that is written follows.

constexpr std::string_view kMtpRule = "multi-token prediction";

// Whether Hugging Face has names for them in this family.
bool can_have_mtp(const Settings& settings);

// The config's key for how many there are.
std::string_view mtp_count_key(const Settings& settings);

// With the MTP layers that these Hugging Face tensor names show.
Settings with_stored_mtp(Settings settings, const HasTensor& has);

// With those that a Megatron checkpoint's keys, or the names of its ranks' tensors, show.
Settings with_megatron_mtp(Settings settings, const HasTensor& has);

// With the MTP layers that a release with this config would have.
Settings with_declared_mtp(Settings settings, const Json& config);

// Whether a model with this config may have them. Qwen3-Next's releases do not count theirs.
bool may_have_mtp(const Settings& settings, const Json& config);

// Whether the family has names for copies of the embedding and the head in them.
bool can_repeat_vocabulary(const Settings& settings);

// Whether this Hugging Face name is of one of their tensors.
bool is_mtp_name(const Settings& settings, std::string_view name);

// Makes the config name as many as the layout holds.
void write_mtp_count(const Model& model, const Layout& layout, Json& config);

// What to tell the user, if the layout holds fewer than the model has or its config names.
std::optional<std::string> mtp_note(const Model& model, const Layout& layout, const Json& config);

}  // namespace reloom
