#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "codecs/codec.h"
#include "codecs/dialect.h"

namespace reloom {

// Where several have an encoding, the first that suits its bare name is its default.
std::span<const DialectPtr> dialects();

// Each dialect's usual ones, so several may share a name.
std::span<const CodecPtr> codecs();

// Of those that can be encoded, each once.
std::vector<std::string> encoder_names();

// The codec for a scheme, and a source with this config. Those that need rows count only if
// `packed`, and then alone. Null if that leaves none of this name.
CodecPtr find_encoder(const Scheme& scheme, const Json& config, bool packed);

// Whether a model's config has no `quantization_config`, or one that some dialect reads.
bool is_known_quantization(const Json& config);

// What a model's config declares. A `quantization_config` that no dialect reads is an error.
std::vector<CodecPtr> declared_codecs(const Json& config);

// The `quantization_config` that declares all of them. It is an error if there is none.
Json declare_codecs(const CodecUsage& usage);

const Dialect& dialect_of(const Codec& codec);

}  // namespace reloom
