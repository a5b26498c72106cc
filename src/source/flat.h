#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "source/worker_pool.h"

// A parameter as one run of values in row-major order, which folding its axes does not change.
namespace reloom {

// Whether it is an integer or the like, which is copied and compared as bytes and never cast.
inline bool is_opaque(const Source& source, size_t parameter) {
  return !is_weight_dtype(source.storage(parameter).origin.dtype);
}

// The narrowest dtype in which it can be read exactly.
DType reading_dtype(const Source& source, size_t parameter);

void gather_flat(Worker& worker, const Model& model, size_t parameter, Range values, DType dtype,
                 std::byte* to);

// The parameter's values in another shape, gathered from `source` through `pool` as they are read.
ContainerTensor reshaped(const Source& source, std::shared_ptr<WorkerPool> pool, size_t parameter,
                         const Dims& shape);

// "[3, 5]": where the value with this flat index is.
std::string describe_position(const Dims& shape, int64_t index);

}  // namespace reloom
