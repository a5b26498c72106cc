#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "codecs/format.h"
#include "codecs/scheme.h"
#include "models/family.h"
#include "models/model.h"

// Which codecs a model can be held in. Its family's rows tell.
namespace reloom {

// That of the rows for packed experts. Null if the family has none.
CodecPtr packed_codec(const Family& family);

// Whether engines tell the encoding of its experts from the key `expert_dtype`, and load MXFP4 ones
// in DeepSeek-V4's form alone.
bool states_expert_dtype(const Model& model);

// The one that `--quant` names, for a source with this config.
CodecPtr codec_for(const Model& model, Scheme scheme, const Json& config);

// A warning if transformers would not load some experts of a model in that codec, given whether
// they are in it. Otherwise empty.
std::string note_on_experts(const Family& family, const Codec& codec, bool quantized);

// With the `quantization_config` of its language model, if it has none of its own, as loaders do.
Json with_quantization_on_top(const Json& config);

// What a config declares. It is an error if no codec reads it, or one needs rows that the family
// lacks.
std::vector<CodecPtr> read_codecs(const Json& config, const Family& family);
// False where that would be the error.
bool can_decode(const Json& config, const Family& family);

}  // namespace reloom
