#pragma once

#include <memory>

#include "adapters/changes.h"

namespace reloom {

// `base` with the changes made as it is read. What they leave alone stays in its own tensors.
std::shared_ptr<const Source> merged_source(std::shared_ptr<const Source> base,
                                            const Changes& changes);

// Whether `merged` takes this expert's share of a parameter from elsewhere than its `base` does.
bool is_changed(const Source& merged, const Source& base, const std::string& name, int64_t expert);

// Whether an adapter is merged into any of its MXFP4 or FP8 weights.
bool changes_quantized_weights(const Checkpoint& checkpoint);

}  // namespace reloom
