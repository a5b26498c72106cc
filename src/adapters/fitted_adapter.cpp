#include "adapters/fitted_adapter.h"

#include <memory>
#include <utility>

#include "adapters/carried_tying.h"
#include "adapters/new_head.h"
#include "adapters/plain_bytes.h"
#include "adapters/plain_names.h"
#include "adapters/tinker_names.h"
#include "adapters/trained_tokens.h"
#include "adapters/tying.h"
#include "adapters/vocabulary.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

// Unties `checkpoint` if the changes need that.
Changes fit_changes(const AdapterSettings& settings, const Container& tensors,
                    Checkpoint& checkpoint) {
  if (checkpoint.model().is_carried()) return fit_carried_changes(settings, tensors, checkpoint);
  if (!checkpoint.model().is_tied()) {
    return find_changes(settings, tensors, checkpoint);
  }
  Checkpoint apart = untied(checkpoint);
  Changes changes = find_changes(settings, tensors, apart);
  spread_over_tie(apart.model().embedding(), apart.model().head(), settings, changes);
  if (auto tied = retie(changes, apart.model(), checkpoint.model())) return std::move(*tied);
  checkpoint = std::move(apart);
  checkpoint.notes.emplace_back(kUntiedNote);
  return changes;
}

void note_unsloths_order(const AdapterSettings& settings, Checkpoint& base) {
  for (const auto& [leaf, order] : settings.expert_orders) {
    if (order == ExpertOrder::kOldUnsloth && settings.targets.parameter_leaves().contains(leaf) &&
        settings.is_grouped_by_expert(leaf, base.model().model_type())) {
      base.notes.emplace_back(
          "Unsloth saved this adapter with no lora_B_layout, so it is read as Unsloth reads it: "
          "grouped_by_expert");
      return;
    }
  }
}

}  // namespace

FittedAdapter fit_adapter(Checkpoint base, const AdapterSettings& settings,
                          const Container& tensors) {
  AdapterSettings own = settings;
  Container plain = with_plain_bytes(with_plain_names(tensors));
  rename_tinkers_modules(plain, own);
  take_adapters_head(plain, base);
  const bool tied =
      base.model().is_carried() ? declares_tie(*base.config) != false : base.model().is_tied();
  require_trained_rows(own, plain, tied);
  const std::shared_ptr<const Model> given = base.source->shared_model();
  take_adapters_vocabulary(own, plain, base);
  Changes changes = fit_changes(own, plain, base);
  require_new_rows(*given, base.model(), changes);
  note_unsloths_order(own, base);
  return {std::move(base), std::move(changes)};
}

}  // namespace reloom
