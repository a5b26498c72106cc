#include "plan/losses.h"

#include <algorithm>
#include <cmath>

#include "models/model.h"
#include "reloom/reloom.h"

namespace reloom {

void Losses::add(const Losses& more) {
  for (const auto& [kind, outcome] : more.by_kind) by_kind[kind].add(outcome);
}

std::vector<QuantizationError> Losses::report() const {
  std::vector<QuantizationError> report;
  for (const auto& [kind, outcome] : by_kind) {
    const auto& [loss, survival, blocks, kept, rescaled] = outcome;
    report.push_back({kind, loss.values > 0 ? std::sqrt(loss.errors / loss.values) : 0, {}});
    if (survival.update > 0) report.back().survived = survival.left / survival.update;
    if (blocks > 0) report.back().kept = static_cast<double>(kept) / static_cast<double>(blocks);
    report.back().rescaled = rescaled;
  }
  return report;
}

std::string reported_as(const Model& model, size_t parameter) {
  std::string_view rest = model[parameter].local_name();
  if (!model.is_carried()) return std::string(rest);
  std::string kind;
  while (!rest.empty()) {
    const std::string_view word = rest.substr(0, rest.find('.'));
    const bool counts = !word.empty() && word.find_first_not_of("0123456789") == std::string::npos;
    kind.append(kind.empty() ? "" : ".").append(counts ? "*" : word);
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
  }
  return kind;
}

}  // namespace reloom
