#pragma once

#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "tensor/dtype.h"

namespace reloom {

// The tensors that transformers holds in f32 when it loads a carried model in a 16-bit dtype.
// Casting them on disk would give another model than casting on loading.
class F32Tensors {
 public:
  F32Tensors(const Json& config, DType dtype);

  [[nodiscard]] bool include(std::string_view name) const;

 private:
  std::vector<std::string_view> marks_;
};

}  // namespace reloom
