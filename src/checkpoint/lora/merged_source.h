#pragma once

#include <memory>

#include "checkpoint/lora/changes.h"

namespace reloom {

// `base` with the changes made as it is read. What they leave alone stays in its own tensors.
std::shared_ptr<const Source> merged_source(std::shared_ptr<const Source> base,
                                            const Changes& changes);

}  // namespace reloom
