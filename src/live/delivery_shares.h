#pragma once

#include <span>
#include <string>
#include <vector>

#include "live/delivery.h"

namespace reloom {

// What engines' workers hold of the served tensors. Workers that hold the same are one class, so
// that plans do not grow with the number of engines.
class Shares {
 public:
  // Each class that holds any of it holds it all, within one of its boxes.
  struct Part {
    Box box;
    size_t audience = 0;
  };

  // For each class: {name: {"dtype": name, "boxes": [[origin, shape], ...]}} in JSON. With none,
  // one class holds everything.
  Shares(std::span<const ServedTensor> tensors, std::span<const std::string> texts);

  [[nodiscard]] size_t classes() const { return dtypes_.size(); }
  // Without what no class holds.
  [[nodiscard]] const std::vector<Part>& parts(size_t tensor) const { return parts_[tensor]; }
  // The sets of classes that hold a part, each in ascending order.
  [[nodiscard]] const std::vector<std::vector<size_t>>& audiences() const { return audiences_; }
  [[nodiscard]] DType held_dtype(size_t share, size_t tensor) const {
    return dtypes_[share][tensor];
  }
  // The tensors with elements that no class holds.
  [[nodiscard]] const std::vector<size_t>& unheld() const { return unheld_; }

 private:
  std::vector<std::vector<DType>> dtypes_;
  std::vector<std::vector<Part>> parts_;
  std::vector<std::vector<size_t>> audiences_;
  std::vector<size_t> unheld_;
};

}  // namespace reloom
