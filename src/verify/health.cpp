#include "verify/health.h"

#include <cmath>

#include "base/text.h"
#include "verify/causes.h"
#include "verify/tiles.h"

namespace reloom {
namespace {

using Position = std::array<int64_t, 3>;  // By Axis.
constexpr Position kNowhere = {INT64_MAX, 0, 0};

struct Condition {
  int64_t non_finite = 0;
  Position first_non_finite = kNowhere;
  std::vector<bool> non_zero;  // By expert.
};

// The first in row-major order, whatever order the tile has.
Position first_non_finite(const LoadedTile& loaded, const Region& region, size_t way) {
  const auto& [experts, rows, columns] = region;
  for (int64_t row = rows.begin; row < rows.end(); ++row) {
    for (int64_t column = columns.begin; column < columns.end(); ++column) {
      const Stretch element{{{experts, {row, 1}, {column, 1}}}, {way, way}};
      if (!std::isfinite(loaded.values(element)[0])) return {experts.begin, row, column};
    }
  }
  return kNowhere;
}

std::string describe(const Parameter& parameter, const Position& position) {
  const bool matrix = parameter.role.is_matrix();
  return fmt::format(
      "{}{} {}{}", parameter.role.per_expert() ? fmt::format("expert {}, ", position[kExpert]) : "",
      matrix ? "row" : "element", position[kRow],
      matrix ? fmt::format(", column {}", position[kColumn]) : "");
}

void report(const Parameter& parameter, const Flaws& flaws, const Condition& condition,
            std::vector<Finding>& findings) {
  const auto add = [&](std::string_view cause, std::string detail) {
    findings.push_back({parameter.role.name(), std::string(cause), std::move(detail)});
  };
  if (!flaws.missing.empty()) return add(cause::kMissing, flaws.missing);
  if (!flaws.transposed.empty()) add(cause::kTransposed, flaws.transposed);
  if (condition.non_finite != 0) {
    add(cause::kNonFinite,
        fmt::format("{} of {} values {} NaN or infinite, the first at {}", condition.non_finite,
                    parameter.values(), condition.non_finite == 1 ? "is" : "are",
                    describe(parameter, condition.first_non_finite)));
  }
  std::vector<int64_t> zero;
  for (int64_t expert = 0; expert < parameter.size[kExpert]; ++expert) {
    if (!condition.non_zero[static_cast<size_t>(expert)]) zero.push_back(expert);
  }
  if (std::ssize(zero) == parameter.size[kExpert]) {
    add(cause::kAllZero, "every value is zero");
  } else if (!zero.empty()) {
    add(cause::kAllZero, fmt::format("every value of expert{} {} is zero",
                                     zero.size() > 1 ? "s" : "", list_ranges(zero)));
  }
}

}  // namespace

std::vector<Finding> check_health(CheckedReader& reader, Runner& runner) {
  const Source& source = reader.source();
  const Model& model = source.model();
  std::vector<Condition> conditions;
  for (const Parameter& parameter : model.parameters()) {
    conditions.emplace_back().non_zero.resize(static_cast<size_t>(parameter.size[kExpert]));
  }
  std::mutex mutex;
  Tiling(source, runner.memory())
      .scan(reader, runner, [&](const Tile& tile, const LoadedTile& loaded) {
        for (const Stretch& stretch : tile.stretches()) {
          for (size_t parity = 0; const Census& census : count_values(loaded.values(stretch))) {
            const size_t way = stretch.way[parity++];
            const Position first =
                census.non_finite == 0 ? kNowhere : first_non_finite(loaded, stretch.region, way);
            const std::scoped_lock lock(mutex);
            Condition& condition = conditions[tile.parameter[0][way]];
            condition.non_finite += census.non_finite;
            condition.first_non_finite = std::min(condition.first_non_finite, first);
            const auto expert = static_cast<size_t>(stretch.region[kExpert].begin);
            if (census.non_zero != 0) condition.non_zero[expert] = true;
          }
        }
      });
  std::vector<Finding> findings;
  for (size_t index = 0; index < conditions.size(); ++index) {
    report(model[index], source.flaws(index), conditions[index], findings);
  }
  return findings;
}

}  // namespace reloom
