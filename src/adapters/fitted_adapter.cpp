#include "adapters/fitted_adapter.h"

#include <utility>

#include "adapters/carried_tying.h"
#include "adapters/tying.h"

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

}  // namespace

FittedAdapter fit_adapter(Checkpoint base, const AdapterSettings& settings,
                          const Container& tensors) {
  Changes changes = fit_changes(settings, tensors, base);
  return {std::move(base), std::move(changes)};
}

}  // namespace reloom
