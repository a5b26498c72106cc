#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "adapters/changes.h"

namespace reloom {

// Finds what an adapter does to one expert's share of a parameter. It points into the changes, and
// gives null where there is nothing.
class ChangeIndex {
 public:
  explicit ChangeIndex(const Changes& changes);

  [[nodiscard]] const Update* update(size_t parameter, int64_t expert = 0) const;
  [[nodiscard]] const Replacement* replacement(size_t parameter, int64_t expert = 0) const;
  [[nodiscard]] const TrainedRows* trained_rows(size_t parameter) const;

 private:
  using Share = std::pair<size_t, int64_t>;

  std::map<Share, const Update*> updates_;
  std::map<Share, const Replacement*> replacements_;
  std::map<size_t, const TrainedRows*> trained_rows_;
};

// The number that an update's factors have for one of the model's experts.
inline int64_t factors_expert(const Update& update, int64_t expert) {
  return update.first_expert + expert - update.experts.begin;
}

// Whether it is the base's own matrix, which PEFT saves along with an embedding's factors. A bias
// from under a LoRA layer may have been trained.
bool is_copy_of_base(const Replacement& replacement);

}  // namespace reloom
