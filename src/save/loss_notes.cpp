#include "save/loss_notes.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "adapters/survival.h"
#include "base/error.h"

namespace reloom {
namespace {

std::string describe_loss(const QuantizationError& each) {
  const std::optional<double>& survived = each.survived;
  std::string note =
      fmt::format("{}: quantized with an error of {:.2f}%", each.parameter, 100 * each.error);
  if (!survived) return note;
  if (*survived > 2 - kLeastSurvival) {
    return fmt::format("warning: {}, which outweighs the update", note);
  }
  return fmt::format("{}{}; {:.1f}% of the update survived, and {:.1f}% was lost",
                     *survived < kLeastSurvival ? "warning: " : "", note, 100 * *survived,
                     100 * std::max(1 - *survived, 0.0));
}

std::string describe_kept(double kept) {
  if (kept == 1) return "every block has the release's bytes";
  if (kept == 0) return "no block kept the release's bytes";
  return fmt::format("{:.1f}% of the blocks kept the release's bytes",
                     std::clamp(100 * kept, 0.1, 99.9));
}

}  // namespace

std::vector<std::string> quantization_notes(std::span<const QuantizationError> errors) {
  std::vector<std::string> notes;
  const auto is_unchanged = [](const QuantizationError& each) {
    return each.kept == 1 && !each.survived;
  };
  if (!errors.empty() && std::ranges::all_of(errors, is_unchanged)) {
    return {"no quantized weight has changed, so every block has the release's bytes"};
  }
  for (const QuantizationError& each : errors) {
    std::string& note = notes.emplace_back(is_unchanged(each) ? each.parameter + ": unchanged"
                                                              : describe_loss(each));
    if (each.kept) note += "; " + describe_kept(*each.kept);
    if (each.rescaled == 0) continue;
    note += fmt::format("; {} a larger global scale, since values outgrew the release's",
                        each.rescaled == 1 ? std::string("1 matrix has")
                                           : fmt::format("{} matrices have", each.rescaled));
  }
  return notes;
}

}  // namespace reloom
