#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace reloom {

// What a dtype means for a carried model, of whose tensors only names and dtypes are known.
struct Casting {
  std::vector<DType> dtypes;  // One for each parameter.
  DType main = DType::kBF16;  // Of most of the values that are neither quantized nor integers.
  bool quantized = false;     // In a way that Reloom cannot decode.
  std::vector<std::string> notes;
};

// Without a `dtype`, each keeps its own.
Casting cast_carried(const Checkpoint& checkpoint, std::optional<DType> dtype);

}  // namespace reloom
