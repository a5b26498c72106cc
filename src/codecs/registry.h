#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "codecs/codec.h"

namespace reloom {

// Each in the form that its name asks for. Several may share a name, and then a model takes the
// first that it can hold.
std::span<const CodecPtr> codecs();

// For a test's own. No other thread may be using the library.
void add_codec(CodecPtr codec);

// Of those that can be encoded, each once.
std::vector<std::string> encoder_names();

// Whether a model's config has no `quantization_config`, or one that some codec reads.
bool is_known_quantization(const Json& config);

// What a model's config declares. A `quantization_config` that no codec reads is an error.
std::vector<CodecPtr> declared_codecs(const Json& config);

// The `quantization_config` that declares all of them. It is an error if there is none.
Json declare_codecs(const CodecUsage& usage);

}  // namespace reloom
