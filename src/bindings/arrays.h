#pragma once

#include <span>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "bindings/calls.h"
#include "reloom/reloom.h"
#include "tensor/dtype.h"

// Tensors cross as flat bytes, and Python names their dtypes.
namespace reloom::python {

using InBytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using OutBytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Shape = std::vector<std::int64_t>;
using Header = std::tuple<std::string, std::string, Shape>;  // Name, dtype, shape.
using TensorParts = std::tuple<std::string, std::string, Shape, Bytes>;

// In Reloom's spelling or torch's.
inline DType dtype_named(const std::string& name) {
  auto dtype = find_dtype(&DTypeInfo::name, name);
  if (!dtype) dtype = find_dtype(&DTypeInfo::torch, name);
  if (!dtype) fail("{} is not a supported dtype", name);
  return *dtype;
}

// Nothing writes through the span of an input.
template <typename Array>
std::span<std::byte> bytes_of(const Array& array) {
  return std::as_writable_bytes(std::span(const_cast<std::uint8_t*>(array.data()), array.size()));
}

inline TensorParts parts_of(const Tensor& tensor) {
  const TensorInfo& info = tensor.info;
  auto size = static_cast<size_t>(size_of(dtype_named(info.dtype)));
  for (const std::int64_t extent : info.shape) size *= static_cast<size_t>(extent);
  return {info.name, info.dtype, info.shape, share_bytes(tensor.data, size)};
}

}  // namespace reloom::python
