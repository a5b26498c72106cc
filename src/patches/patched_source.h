#pragma once

#include <memory>

#include "patches/patched_pages.h"

namespace reloom {

// The weights that `pages` makes of `base`. Quantized tensors keep their names and arrangement, and
// so do those that are whole matrices in row-major order. `model` has the base's parameters.
std::shared_ptr<const Source> patched_source(const std::shared_ptr<PatchedPages>& pages,
                                             const Source& base,
                                             std::shared_ptr<const Model> model);

// What it makes of the base's calibrated scales.
Container patched_calibration(const std::shared_ptr<PatchedPages>& pages, const Container& base);

}  // namespace reloom
