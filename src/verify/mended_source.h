#pragma once

#include <memory>
#include <optional>
#include <span>

#include "source/checked_reader.h"
#include "verify/matching.h"

namespace reloom {

// The reader's weights with each match undone, computed as they are read. Values are only moved,
// and quantized ones keep their cells wherever whole blocks move. `matches` is by parameter, and
// `reader` must outlive the result.
std::shared_ptr<const Source> mended_source(CheckedReader& reader,
                                            std::span<const std::optional<ParameterMatch>> matches);

}  // namespace reloom
