#pragma once

#include <vector>

#include "containers/container.h"

namespace reloom {

template <typename T>
ContainerTensor tensor_of(DType dtype, const Dims& shape, const std::vector<T>& values) {
  const BlobPtr blob = string_blob(
      "memory", {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
  return {dtype, shape, {{Box::whole(shape), blob, 0, blob->size()}}};
}

}  // namespace reloom
