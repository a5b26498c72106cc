#include "adapters/survival.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "adapters/survey.h"
#include "base/text.h"

namespace reloom {
namespace {

// Such as "about 54% of the adapter's update survives rounding to bf16".
std::string describe(double share, const Roundings& roundings) {
  std::set<std::string> names;
  for (const auto& rounding : roundings) {
    if (rounding) names.emplace(rounding->name());
  }
  if (names.size() > 1) names.erase(std::string(name_of(DType::kF32)));
  // A share that falls short must not read as 90%.
  const double percent = share < kLeastSurvival ? std::floor(100 * share) : std::round(100 * share);
  return fmt::format("about {}% of the adapter's update survives rounding to {}",
                     static_cast<int>(std::clamp(percent, 0.0, 100.0)),
                     join(std::vector(names.begin(), names.end()), " and "));
}

}  // namespace

std::optional<double> estimate_survival(const Checkpoint& checkpoint, const Roundings& roundings,
                                        Runner& runner) {
  if (!checkpoint.unmerged) return std::nullopt;
  const Survival sums = survey_update(*checkpoint.source, *checkpoint.unmerged, roundings, runner);
  return sums.update > 0 ? std::optional(sums.left / sums.update) : std::nullopt;
}

std::optional<double> require_survival(const Checkpoint& checkpoint, const Roundings& roundings,
                                       std::string_view remedy, Runner& runner) {
  const std::optional<double> share = estimate_survival(checkpoint, roundings, runner);
  if (share && *share < kLeastSurvival) fail("only {}. {}", describe(*share, roundings), remedy);
  return share;
}

bool names_rounding(const Target& target) {
  // "none" leaves the dtype open.
  return target.like || target.dtype != "keep" || (!target.quant.empty() && target.quant != "none");
}

std::optional<std::string> check_survival(const Checkpoint& checkpoint, const Target& target,
                                          std::span<const OutputTensor> tensors, Runner& runner) {
  if (!checkpoint.unmerged) return std::nullopt;
  Roundings roundings = roundings_of(checkpoint.model(), tensors);
  for (auto& rounding : roundings) {
    if (rounding && rounding->codec) rounding.reset();
  }
  const std::optional<double> share =
      names_rounding(target)
          ? estimate_survival(checkpoint, roundings, runner)
          : require_survival(
                checkpoint, roundings,
                "Give --dtype f32 to keep it, or name this dtype with --dtype to accept "
                "the loss",
                runner);
  if (!share) return std::nullopt;
  const bool partial = std::ranges::any_of(tensors, &OutputTensor::encodes);
  return fmt::format("{}{}{}", *share < kLeastSurvival ? "warning: " : "",
                     partial ? "outside the quantized weights, " : "", describe(*share, roundings));
}

}  // namespace reloom
