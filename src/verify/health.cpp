#include "verify/health.h"

#include <cmath>
#include <numeric>

#include "base/text.h"
#include "models/modules/moe.h"
#include "source/flat.h"
#include "verify/bounds.h"
#include "verify/causes.h"
#include "verify/opaque.h"
#include "verify/scales.h"
#include "verify/tiles.h"

namespace reloom {
namespace {

using Position = std::array<int64_t, 3>;  // By Axis.
constexpr Position kNowhere = {INT64_MAX, 0, 0};

// The values of one bad kind.
struct Offenders {
  int64_t count = 0;
  Position first = kNowhere;

  void add(const Offenders& other) {
    count += other.count;
    first = std::min(first, other.first);
  }
};

struct Condition {
  Offenders non_finite;
  Offenders huge;
  std::vector<bool> non_zero;  // By expert.
};

bool is_non_finite(float value) { return !std::isfinite(value); }
bool is_nan(float value) { return std::isnan(value); }
bool is_huge(float value) { return std::isfinite(value) && std::abs(value) >= kHuge; }

int64_t count_nans(const Values& values, size_t parity) {
  int64_t count = 0;
  for (auto i = static_cast<int64_t>(parity); i < values.count; i += 2)
    count += is_nan(values[i]) ? 1 : 0;
  return count;
}

// Finds the first in row-major order, whatever order the tile has.
Offenders locate(int64_t count, bool (*offends)(float), const LoadedTile& loaded,
                 const Region& region, size_t way) {
  const auto& [experts, rows, columns] = region;
  for (int64_t row = rows.begin; row < rows.end() && count != 0; ++row) {
    for (int64_t column = columns.begin; column < columns.end(); ++column) {
      const Stretch element{{{experts, {row, 1}, {column, 1}}}, {way, way}};
      if (offends(loaded.values(element)[0])) return {count, {experts.begin, row, column}};
    }
  }
  return {};
}

std::string describe(const Parameter& parameter, const Position& position) {
  if (parameter.use == Use::kRaw) {
    const int64_t row = position[kExpert] * parameter.size[kRow] + position[kRow];
    return describe_position(parameter.shape, row * parameter.size[kColumn] + position[kColumn]);
  }
  const bool matrix = parameter.is_matrix();
  return fmt::format("{}{} {}{}",
                     parameter.per_expert ? fmt::format("expert {}, ", position[kExpert]) : "",
                     matrix ? "row" : "element", position[kRow],
                     matrix ? fmt::format(", column {}", position[kColumn]) : "");
}

void report(const Parameter& parameter, const Flaws& flaws, const Condition& condition,
            std::vector<Finding>& findings) {
  const auto add = [&](std::string_view cause, std::string detail) {
    findings.push_back({parameter.name, std::string(cause), std::move(detail)});
  };
  if (!flaws.missing.empty()) return add(cause::kMissing, flaws.missing);
  if (!flaws.transposed.empty()) add(cause::kTransposed, flaws.transposed);
  const auto add_any = [&](std::string_view cause, const Offenders& found, std::string_view what) {
    if (found.count == 0) return;
    add(cause,
        fmt::format("{} of {} values {} {}, the first at {}", found.count, parameter.values(),
                    found.count == 1 ? "is" : "are", what, describe(parameter, found.first)));
  };
  add_any(cause::kNonFinite, condition.non_finite,
          may_hold_bounds(parameter) ? "NaN" : "NaN or infinite");
  if (condition.non_finite.count == 0)
    add_any(cause::kOutOfRange, condition.huge, fmt::format("beyond {:.0e}", kHuge));
  // Their zeros may be meant.
  if (parameter.use == Use::kRaw || parameter.needs_no_values()) return;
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

// Whether a table names only experts that there are.
void check_table(CheckedReader& reader, size_t index, std::vector<Finding>& findings) {
  const Model& model = reader.source().model();
  const Parameter& table = model[index];
  if (table.use != Use::kIndices || !reader.source().flaws(index).missing.empty()) return;
  std::vector<float> values(static_cast<size_t>(table.values()));
  Worker worker{Gatherer(reader)};
  gather_flat(worker, model, index, {0, table.values()}, DType::kF32,
              reinterpret_cast<std::byte*>(values.data()));
  const auto experts = static_cast<float>(model.settings()[kExperts]);
  const auto stray =
      std::ranges::find_if(values, [&](float value) { return value < 0 || value >= experts; });
  if (stray == values.end()) return;
  findings.push_back(
      {table.name, std::string(cause::kOutOfRange),
       fmt::format("it names expert {} at {}, but there are {}", *stray,
                   describe_position(table.shape, stray - values.begin()), experts)});
}

}  // namespace

std::vector<Finding> check_health(CheckedReader& reader, Runner& runner) {
  std::vector<size_t> all(reader.source().model().parameters().size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<Finding> findings = check_health(reader, all, runner);
  const std::vector<Finding> scales = check_scales(reader, runner);
  drop_explained(scales, findings);
  findings.insert(findings.end(), scales.begin(), scales.end());
  for (const size_t index : all) check_table(reader, index, findings);
  for (Finding& finding : check_opaque(reader, opaque_parameters(reader.source()), runner)) {
    findings.push_back(std::move(finding));
  }
  return findings;
}

std::vector<Finding> check_health(CheckedReader& reader, std::span<const size_t> parameters,
                                  Runner& runner) {
  const Source& source = reader.source();
  const Model& model = source.model();
  std::vector<Condition> conditions(model.parameters().size());
  std::vector<ParameterPair> readable;
  for (const size_t index : parameters) {
    conditions[index].non_zero.resize(static_cast<size_t>(model[index].size[kExpert]));
    if (source.flaws(index).missing.empty() && !is_opaque(source, index))
      readable.push_back({index, index});
  }
  std::mutex mutex;
  Tiling(source, source, readable, runner.memory())
      .scan(reader, runner, [&](const Tile& tile, const LoadedTile& loaded) {
        for (const Stretch& stretch : tile.stretches()) {
          for (size_t parity = 0; Census census : count_values(loaded.values(stretch))) {
            const size_t way = stretch.way[parity];
            const bool bounded = may_hold_bounds(model[tile.parameter[0][way]]);
            if (bounded) {
              census.huge = 0;
              if (census.non_finite != 0)
                census.non_finite = count_nans(loaded.values(stretch), parity);
            }
            ++parity;
            const Offenders non_finite = locate(census.non_finite, bounded ? is_nan : is_non_finite,
                                                loaded, stretch.region, way);
            const Offenders huge = locate(census.huge, is_huge, loaded, stretch.region, way);
            const std::scoped_lock lock(mutex);
            Condition& condition = conditions[tile.parameter[0][way]];
            condition.non_finite.add(non_finite);
            condition.huge.add(huge);
            const auto expert = static_cast<size_t>(stretch.region[kExpert].begin);
            if (census.non_zero != 0) condition.non_zero[expert] = true;
          }
        }
      });
  std::vector<Finding> findings;
  for (const size_t index : parameters) {
    report(model[index], source.flaws(index), conditions[index], findings);
  }
  return findings;
}

}  // namespace reloom
