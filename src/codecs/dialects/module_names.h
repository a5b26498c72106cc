#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"

namespace reloom {

// Modules as a `quantization_config` lists them. Loaders put a model under one root or another, so
// roots are not compared. Each test is given all the names that one module goes by.
class ModuleNames {
 public:
  // Null adds none.
  void add(const Json* list);

  // Whether an entry is the module's whole name, or is a "re:" expression that matches it.
  [[nodiscard]] bool name(std::span<const std::string> spellings) const;
  // Whether an entry, in which "*" stands for any text, is the name's last parts.
  [[nodiscard]] bool end(std::span<const std::string> spellings) const;

 private:
  std::set<std::string, std::less<>> plain_;
  std::vector<std::string> wildcards_;
  std::vector<std::function<bool(const std::string&)>> expressions_;
};

}  // namespace reloom
