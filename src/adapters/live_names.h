#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "layouts/layout.h"

namespace reloom {

// A tensor of the model that PEFT wrapped, and where its values are in a carried model.
struct LiveTensor {
  Dims shape;
  // One piece for each parameter. Several are the experts that transformers fuses on loading.
  StoredTensor place;
  // Whether it is known to be a stack of matrices that are each [out, in].
  bool outputs_first = false;
  bool is_fused = false;
};

// An adapter names tensors as transformers holds them in memory, which often is not as they are
// saved. This knows the differences that leave the values as they are: prefixes, a few renamings,
// and experts saved one by one. It finds no other.
class LiveNames {
 public:
  explicit LiveNames(const Model& model);

  [[nodiscard]] std::optional<LiveTensor> find(const std::string& name) const;

  // The experts' matrices that Tinker calls w1, w2 or w3, if they are saved one by one.
  [[nodiscard]] std::optional<LiveTensor> find_stack(const std::string& module) const;

  // The same for a live name and its saved one.
  [[nodiscard]] std::string plain(const std::string& name) const;

  // The saved tensors of the module that holds this one.
  [[nodiscard]] std::vector<size_t> beside(const std::string& name) const;

 private:
  [[nodiscard]] std::optional<size_t> saved(const std::string& name) const;
  [[nodiscard]] std::optional<LiveTensor> fuse(const std::string& name,
                                               std::span<const std::string_view> matrices) const;

  const Model& model_;
  std::multimap<std::string, size_t> by_plain_name_;
};

}  // namespace reloom
