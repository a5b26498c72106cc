#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "containers/pickle_value.h"

// Which elements of a DTensor a rank holds, by its pickled DTensorSpec.
namespace reloom {

// Neighbouring indices along one axis of the whole tensor.
struct IndexRun {
  int64_t begin = 0;
  int64_t size = 0;
};

struct MeshShare {
  // For each axis, the runs that lie end to end in the local tensor. At most one axis has several.
  std::vector<std::vector<IndexRun>> axes;
  std::optional<int64_t> rank;  // That saved it, if its version of torch records that.
};

// Empty if the rank is not in the tensor's mesh.
std::optional<MeshShare> mesh_share(const pickle::Value& spec, const Dims& shape);

}  // namespace reloom
