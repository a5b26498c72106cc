#pragma once

#include <optional>
#include <set>

#include "adapters/adapter_form.h"
#include "adapters/change_index.h"
#include "adapters/factor_stack.h"

namespace reloom {

// The one product that makes the updates of all the parameters in a slot. Those that share their
// factor of the columns share a block of the rank, and the others each have their own.
struct LoraModule {
  const Slot* slot = nullptr;
  FactorStack rows;  // Its scale is the module's.
  FactorStack columns;
  std::optional<Dims> kernel{};          // A convolution's.
  std::optional<FactorStack> lengths{};  // DoRA's.
  std::optional<FactorStack> lora_bias{};

  [[nodiscard]] bool is_empty() const { return rows.parts.empty(); }
  // No lower than it is. The rest is zeros.
  void set_rank(int64_t rank) { rows.rank = columns.rank = rank; }
  void set_scale(float scale);
};

// It points into `slot` and the changes. Adds the updates that it takes to `taken`.
LoraModule compose_module(const Slot& slot, const Model& model, const ChangeIndex& changes,
                          std::set<const Update*>& taken);

}  // namespace reloom
