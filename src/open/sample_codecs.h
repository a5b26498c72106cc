#pragma once

#include <span>

#include "base/json_fwd.h"
#include "containers/container.h"
#include "layouts/layout.h"

namespace reloom {

// Has a sample's projections come from the codecs that its config gives them, so that keeping
// encodes them.
void mark_quantized(const Model& model, const Json& config, std::span<const CodecPtr> declared,
                    const Layout& layout, Container& container);

}  // namespace reloom
