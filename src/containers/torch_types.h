#pragma once

#include <optional>
#include <string_view>

#include "containers/pickle_value.h"
#include "tensor/dtype.h"

namespace reloom {

inline constexpr std::string_view kTorchUtils = "torch._utils";
inline constexpr std::string_view kRebuildTyped = "_rebuild_tensor_v2";
// For dtypes that have no storage class.
inline constexpr std::string_view kRebuildUntyped = "_rebuild_tensor_v3";

// From a global such as torch.bfloat16 or, by the other spelling, torch.BFloat16Storage.
inline DType torch_dtype(const pickle::Value& global,
                         std::string_view DTypeInfo::*spelling = &DTypeInfo::torch) {
  const std::optional<DType> dtype = find_dtype(spelling, global.name());
  if (!dtype || global.module_name() != "torch") {
    fail("the element type {} is not supported", global.describe());
  }
  return *dtype;
}

}  // namespace reloom
