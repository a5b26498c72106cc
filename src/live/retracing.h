#pragma once

#include <span>
#include <string>
#include <vector>

#include "layouts/traced.h"
#include "open/shards.h"

// A live carried model's parameters are what its class saves. A checkpoint may have other names for
// them, which the class converts as it loads.
namespace reloom {

// `description`, with a parameter for each of `saved`. Those that hold values of the `exact`
// tensors are kept in f32.
ModelDescription traced_model(ModelDescription description, const Traces& saved,
                              std::span<const size_t> exact);

// The names and shapes of a carried checkpoint's tensors, second copies included.
std::vector<std::pair<std::string, Dims>> carried_shapes(const Checkpoint& checkpoint);

// The checkpoint as one of `model`. The first traces make its parameters of those tensors, and any
// others make second copies. An adapter stays merged, and cannot be told apart.
Checkpoint retraced(Checkpoint checkpoint, const std::shared_ptr<const Model>& model,
                    std::span<const Traces> traces);

}  // namespace reloom
