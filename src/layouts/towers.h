#pragma once

#include "base/json_fwd.h"
#include "layouts/resolver.h"

// The towers that feed a language model images and sound. A trainer may save none of them and
// leave the config as it was, so the tensors decide whether a checkpoint has them.
namespace reloom {

bool is_multimodal(const Settings& settings);
// Whether it holds parameters of a tower.
bool is_of_tower(const Model& model, const StoredTensor& tensor);

// With kTextAlone, unless one of these Hugging Face or Megatron names is a tower's, and with
// kTrainedAlone if they show that.
Settings with_held_towers(Settings settings, const HasTensor& has);

// Whether `text` is a whole config of the language model within the multimodal `whole`, by type.
bool is_text_of(const Json& text, const Json& whole);
// `whole` around that language model.
Json with_text_config(const Json& whole, const Json& text);

// A folder whose config describes towers must hold them.
void require_towers(const Model& model);

}  // namespace reloom
