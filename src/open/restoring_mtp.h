#pragma once

#include <span>

#include "open/opening.h"

namespace reloom {

// What a trainer's save lacks of multi-token prediction (MTP), taken from elsewhere.

// Megatron's MTP uses the model's embedding and head. Most releases repeat them in the layer, so
// the result should too, unless the model that the run started from is known to do without.
bool should_share_vocabulary(const Settings& settings, std::span<const fs::path> config_folders,
                             const Supplied& supplied);
// Repeats them if it should.
void share_vocabulary_with_mtp(Checkpoint& checkpoint, std::span<const fs::path> config_folders,
                               const Supplied& supplied);

// If the checkpoint has no MTP layers and the supplied base model does, adds those.
void restore_mtp(Checkpoint& checkpoint, const Supplied& supplied);

// For a trainer's save: the layers' experts are to be written fused if the supplied base's are.
void spell_mtp_like_base(Checkpoint& checkpoint, const Supplied& supplied);

}  // namespace reloom
