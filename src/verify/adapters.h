#pragma once

#include <optional>
#include <string>
#include <vector>

#include "adapters/change_index.h"
#include "adapters/lone_adapter.h"
#include "base/runner.h"
#include "reloom/reloom.h"

namespace reloom {

// Compares two adapters of one base by what they do to it, whatever their forms and ranks.
Verdict verify_adapters(const LoneAdapter& a, const LoneAdapter& b, const RunOptions& run);

// One of the two. Parameters go by name, since only one side may have parted a tied head.
class AdapterSide {
 public:
  explicit AdapterSide(const LoneAdapter& adapter)
      : adapter_(adapter), changes_(adapter.fitted.changes) {}

  [[nodiscard]] const LoneAdapter& adapter() const { return adapter_; }
  [[nodiscard]] const ChangeIndex& changes() const { return changes_; }
  // A head that it lacks is its embedding.
  [[nodiscard]] size_t index_of(const Parameter& parameter) const;

 private:
  const LoneAdapter& adapter_;
  ChangeIndex changes_;
};

// The low-rank part, and DoRA's magnitudes. `model` has the parameter.
std::optional<Finding> compare_updates(const AdapterSide& a, const AdapterSide& b,
                                       const Model& model, size_t parameter, FactorCache& cache);

// What is held in full, trainable tokens, and a value head.
std::vector<Finding> compare_saved_values(const AdapterSide& a, const AdapterSide& b,
                                          const Model& model, Runner& runner);

}  // namespace reloom
