#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/quantize.h"

namespace reloom {

struct QuantizationError;

// What quantizing has cost.
struct Losses {
  struct Sums {
    Loss loss;
    Survival survival;
  };

  std::map<std::string, Sums> by_kind;  // Such as "experts.down".

  void add(const std::string& kind, const Sums& more);
  void add(const Losses& more);
  [[nodiscard]] std::vector<QuantizationError> report() const;
};

}  // namespace reloom
