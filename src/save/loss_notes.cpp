#include "save/loss_notes.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "adapters/survival.h"
#include "base/error.h"

namespace reloom {

std::vector<std::string> quantization_notes(std::span<const QuantizationError> errors) {
  std::vector<std::string> notes;
  for (const QuantizationError& each : errors) {
    const std::optional<double>& survived = each.survived;
    std::string note =
        fmt::format("{}: quantized with an error of {:.2f}%", each.parameter, 100 * each.error);
    if (survived && *survived > 2 - kLeastSurvival) {
      note = fmt::format("warning: {}, which outweighs the update", note);
    } else if (survived) {
      note = fmt::format("{}{}; {:.1f}% of the update survived, and {:.1f}% was lost",
                         *survived < kLeastSurvival ? "warning: " : "", note, 100 * *survived,
                         100 * std::max(1 - *survived, 0.0));
    }
    notes.push_back(std::move(note));
  }
  return notes;
}

}  // namespace reloom
