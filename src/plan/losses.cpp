#include "plan/losses.h"

#include <cmath>

#include "reloom/reloom.h"

namespace reloom {

void Losses::add(const std::string& kind, const Sums& more) {
  auto& [loss, survival] = by_kind[kind];
  loss = {loss.values + more.loss.values, loss.errors + more.loss.errors};
  survival = {survival.update + more.survival.update, survival.left + more.survival.left};
}

void Losses::add(const Losses& more) {
  for (const auto& [kind, sums] : more.by_kind) add(kind, sums);
}

std::vector<QuantizationError> Losses::report() const {
  std::vector<QuantizationError> report;
  for (const auto& [kind, sums] : by_kind) {
    const auto& [loss, survival] = sums;
    report.push_back({kind, loss.values > 0 ? std::sqrt(loss.errors / loss.values) : 0, {}});
    if (survival.update > 0) report.back().survived = survival.left / survival.update;
  }
  return report;
}

}  // namespace reloom
