#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "models/settings.h"
#include "tensor/encoding.h"

namespace reloom {

struct Quantization {
  Encoding encoding = Encoding::kMxfp4;
  Fp8Block block{};
};

// What a config's `quantization_config` declares. One that Reloom cannot read is an error.
std::optional<Quantization> read_quantization(const Json& config, const Settings& model);

// Throws unless transformers loads this family in that encoding.
void require_encoding(Encoding encoding, const Settings& model);

}  // namespace reloom
