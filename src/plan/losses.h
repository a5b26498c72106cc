#pragma once

#include <map>
#include <string>
#include <vector>

#include "codecs/keeping.h"

namespace reloom {

class Model;
struct QuantizationError;

// What quantizing has cost.
struct Losses {
  std::map<std::string, Outcome> by_kind;  // Such as "experts.down".

  void add(const Losses& more);
  [[nodiscard]] std::vector<QuantizationError> report() const;
};

// What the report calls a parameter: its name, less its layer and, in a carried model, any numbers.
std::string reported_as(const Model& model, size_t parameter);

}  // namespace reloom
