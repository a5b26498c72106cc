#include "verify/miscoding.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "verify/causes.h"
#include "verify/likeness.h"
#include "verify/rounding_fit.h"

namespace reloom {
namespace {

// In one expert's matrix.
struct Symptom {
  std::string_view cause;
  size_t side = 0;
  std::string detail;
  std::map<std::string, Undo> undos{};
};

double inner(std::span<const float> a, std::span<const float> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus{},
                            [](double x, double y) { return x * y; });
}

// Squared, as a share of the right values'.
double error_of(std::span<const float> values, std::span<const float> right) {
  const double squares = inner(right, right);
  return (inner(values, values) - 2 * inner(values, right) + squares) / squares;
}

std::optional<Symptom> find_cell_fault(const CodedCorner& corner, size_t side,
                                       std::span<const float> own, std::span<const float> other) {
  // That leaves room for an update of half the weights' size.
  constexpr double kMostError = 0.3;
  const double before = error_of(own, other);
  double least = std::min(kMostError, before / 2);
  std::optional<Symptom> best;
  for (const CellFault& fault : known_cell_faults(corner.coded())) {
    // Inverting the right scales would fit wrong ones on the other side too.
    if (fault.cause == cause::kScaleInverted && before < 1) continue;
    const double error = error_of(corner.decode(fault.undos), other);
    if (!(error < least)) continue;
    least = error;
    best = {fault.cause, side,
            fmt::format("{} {}; the error falls from {:.3g}% to {:.3g}% once that is undone",
                        corner.plane_name(fault.undos.begin()->first), fault.detail,
                        100 * std::sqrt(before), 100 * std::sqrt(std::max(error, 0.0)))};
    for (const auto& [plane, undo] : fault.undos) best->undos[corner.plane_name(plane)] = undo;
  }
  return best;
}

std::optional<Symptom> find_lost_scale(const MatrixAt& matrix, size_t side,
                                       std::span<const float> own, std::span<const float> other) {
  constexpr double kLeastFactor = 8;
  // NVFP4's largest code under its largest block scale.
  constexpr float kLargestUnscaled = 6 * 448;
  const double factor = std::sqrt(inner(own, own) / inner(other, other));
  if (!(factor >= kLeastFactor && inner(own, other) >= 0.8 * factor * inner(other, other))) {
    return std::nullopt;
  }
  const std::string effect = fmt::format("the values are {:.4g} times the other side's", factor);
  if (const auto corner = CodedCorner::of(matrix)) {
    const std::optional<size_t> plane = corner->unit_scales();
    if (!plane) return std::nullopt;
    return Symptom{cause::kScaleLost, side,
                   fmt::format("{} is 1, and {}. Export it again with its scales",
                               corner->plane_name(*plane), effect)};
  }
  const float peak = peak_of(own);
  for (const Quantized& way : ways_quantized(matrix, 0)) {
    const std::string_view precision = way.ladder->precision;
    if (way.codec != nullptr || (precision != "nvfp4" && precision != "fp8")) continue;
    if (peak < kLargestUnscaled / 64) break;
    const bool inverted = peak > kLargestUnscaled;
    return Symptom{inverted ? cause::kScaleInverted : cause::kScaleLost, side,
                   fmt::format("{}, as if {} was decoded {} its global scale. Decode it again",
                               effect, precision, inverted ? "with the reciprocal of" : "without")};
  }
  return std::nullopt;
}

// A wrong zero point moves a whole group by one amount, which noise and training do not.
std::optional<Symptom> find_lost_zero_point(const MatrixAt& matrix, size_t side,
                                            const Quantized& way, const MatrixAt& other) {
  constexpr int64_t kEnoughRuns = 128;
  constexpr int64_t kLeastRuns = 16;
  MatrixLines own_lines(matrix, way.along);
  MatrixLines other_lines(other, way.along);
  const int64_t length = way.places.empty() ? own_lines.length() : std::ssize(way.places);
  double errors = 0;
  double shared = 0;
  double squares = 0;
  int64_t runs = 0;
  int64_t raised = 0;
  for (int64_t index = 0; index < own_lines.count() && runs < kEnoughRuns; ++index) {
    const std::array lines = {own_lines.line(index), other_lines.line(index)};
    for (int64_t first = 0; first < length; first += kLevelRun, ++runs) {
      double sum = 0;
      for (int64_t at = first; at < first + kLevelRun; ++at) {
        const auto place =
            static_cast<size_t>(way.places.empty() ? at : way.places[static_cast<size_t>(at)]);
        sum += lines[0][place] - lines[1][place];
        errors += std::pow(lines[0][place] - lines[1][place], 2);
        squares += std::pow(lines[1][place], 2);
      }
      shared += sum * sum / kLevelRun;
      raised += sum > 0 ? 1 : 0;
    }
  }
  if (runs < kLeastRuns || own_lines.length() < kLevelRun || !(shared > 0.6 * errors)) {
    return std::nullopt;
  }
  const bool one_way = 20 * std::min(raised, runs - raised) < runs;
  const Fragment* fragment = matrix.coded();
  return Symptom{
      cause::kZeroPoint, side,
      fmt::format("each group of {} is shifted as a whole, by {:.0f}% of the values' size, as if "
                  "its zero point {}. Export it again with its zero points",
                  fragment != nullptr ? fragment->stored().tensor_name() : "values",
                  100 * std::sqrt(shared / squares), one_way ? "were off by one" : "were lost")};
}

std::optional<Symptom> examine(const std::array<MatrixAt, 2>& matrices) {
  const Block size = CodedCorner::size_for(matrices[0]);
  const std::array<std::span<const float>, 2> values = {
      matrices[0].read({0, size.rows}, {0, size.columns}),
      matrices[1].read({0, size.rows}, {0, size.columns})};
  const std::array corners = {std::vector(values[0].begin(), values[0].end()),
                              std::vector(values[1].begin(), values[1].end())};
  if (corners[0] == corners[1]) return std::nullopt;
  // Where either side's cells could be changed to fit the other's, the larger values are the wrong
  // ones: no fault shrinks them.
  const size_t lead = inner(corners[1], corners[1]) > 1.1 * inner(corners[0], corners[0]) ? 1 : 0;
  const std::array order = {lead, 1 - lead};
  for (const size_t side : order) {
    const auto corner = CodedCorner::of(matrices[side]);
    if (!corner) continue;
    if (auto found = find_cell_fault(*corner, side, corners[side], corners[1 - side])) return found;
  }
  if (auto found = find_lost_scale(matrices[lead], lead, corners[lead], corners[1 - lead])) {
    return found;
  }
  for (const size_t side : order) {
    for (const Quantized& way : ways_quantized(matrices[side], 0)) {
      if (!way.ladder->is_integer) continue;
      return find_lost_zero_point(matrices[side], side, way, matrices[1 - side]);
    }
  }
  return std::nullopt;
}

// The matrices are the broken one, the undone one and the base's.
std::optional<std::string> find_harmed_line(const std::array<MatrixAt, 3>& matrices) {
  // Of the squared error. It leaves room for lines that training moved further than the fault did.
  constexpr double kMostGrowth = 1.1;
  using Errors = std::array<double, 2>;  // Before and after.
  const auto is_harmed = [](const Errors& errors) { return errors[1] > kMostGrowth * errors[0]; };
  std::array lines = {MatrixLines(matrices[0], kColumn), MatrixLines(matrices[1], kColumn),
                      MatrixLines(matrices[2], kColumn)};
  // Runs of columns, since some single ones lie alike in two orders.
  std::vector<Errors> runs(static_cast<size_t>(ceil_div(lines[0].length(), kLevelRun)));
  for (int64_t index = 0; index < lines[0].count(); ++index) {
    const std::span<const float> base = lines[2].line(index);
    Errors row{};
    for (size_t side = 0; side < 2; ++side) {
      const std::span<const float> values = lines[side].line(index);
      for (size_t at = 0; at < base.size(); ++at) {
        const double error = double{values[at]} - base[at];
        row[side] += error * error;
        runs[at / kLevelRun][side] += error * error;
      }
    }
    if (is_harmed(row)) return fmt::format("row {}", index);
  }
  const auto run = std::ranges::find_if(runs, is_harmed);
  if (run == runs.end()) return std::nullopt;
  return fmt::format("column {}", (run - runs.begin()) * kLevelRun);
}

}  // namespace

std::optional<std::string> find_harm(std::span<const Miscoding> miscodings, const Source& broken,
                                     const Source& undone, const Source& base, Runner& runner) {
  std::set<std::string_view> planes;
  for (const Miscoding& miscoding : miscodings) {
    for (const auto& [name, undo] : miscoding.undos) planes.insert(name);
  }
  // A plane may hold several parameters, and they need not all have had the fault.
  const auto is_undone = [&](const Fragment& fragment) {
    return fragment.coded != nullptr &&
           std::ranges::any_of(fragment.coded->planes, [&](const auto& plane) {
             return planes.contains(plane.chunk->tensor_name());
           });
  };
  const Model& model = broken.model();
  std::array readers = {CheckedReader(broken), CheckedReader(undone), CheckedReader(base)};
  const int count = runner.workers_for(kFitMemory * 3 / 2);
  std::array workers = {make_workers(count, readers[0]), make_workers(count, readers[1]),
                        make_workers(count, readers[2])};
  std::vector<std::optional<std::string>> harms(model.parameters().size());
  runner.for_each(harms.size(), count, [&](size_t index, size_t worker) {
    const Parameter& parameter = model[index];
    const std::optional<size_t> twin = base.model().find(parameter.name);
    if (!twin || base.model()[*twin].size != parameter.size ||
        !broken.flaws(index).missing.empty()) {
      return;
    }
    for (int64_t expert = 0; expert < parameter.size[kExpert] && !harms[index]; ++expert) {
      if (std::ranges::none_of(broken.fragments(index, expert), is_undone)) continue;
      const auto line = find_harmed_line({{{&broken, index, expert, &workers[0][worker]},
                                           {&undone, index, expert, &workers[1][worker]},
                                           {&base, *twin, expert, &workers[2][worker]}}});
      if (!line) continue;
      harms[index] = fmt::format("{} of {}{}", *line, parameter.name,
                                 parameter.per_expert ? fmt::format(", expert {}", expert) : "");
    }
  });
  const auto harm = std::ranges::find_if(harms, [](const auto& each) { return each.has_value(); });
  return harm == harms.end() ? std::nullopt : *harm;
}

std::vector<Miscoding> find_miscodings(CheckedReader& first, CheckedReader& second,
                                       std::span<const ParameterPair> pairs,
                                       std::span<const size_t> suspects, Runner& runner) {
  const int count = runner.workers_for(kFitMemory);
  std::vector<Worker> firsts = make_workers(count, first);
  std::vector<Worker> seconds = make_workers(count, second);
  std::vector<std::vector<Miscoding>> by_suspect(suspects.size());
  runner.for_each(suspects.size(), count, [&](size_t index, size_t worker) {
    const ParameterPair& pair = pairs[suspects[index]];
    const Parameter& parameter = first.source().model()[pair.first];
    // The first expert's symptom stands for those of one side and cause.
    std::map<std::pair<size_t, std::string_view>, std::pair<Symptom, std::vector<int64_t>>> groups;
    for (int64_t expert = 0; expert < parameter.size[kExpert]; ++expert) {
      std::optional<Symptom> found =
          examine({{{&first.source(), pair.first, expert, &firsts[worker]},
                    {&second.source(), pair.second, expert, &seconds[worker]}}});
      if (!found) continue;
      auto& [symptom, experts] = groups[{found->side, found->cause}];
      if (experts.empty()) symptom = *found;
      symptom.undos.merge(found->undos);
      experts.push_back(expert);
    }
    for (auto& [key, group] : groups) {
      auto& [symptom, experts] = group;
      by_suspect[index].push_back(
          {suspects[index],
           {parameter.name, std::string(symptom.cause),
            fmt::format("{}in the {}, {}", which_experts(parameter, experts), kSides[symptom.side],
                        symptom.detail)},
           symptom.side,
           std::move(symptom.undos)});
    }
  });
  std::vector<Miscoding> all;
  for (std::vector<Miscoding>& some : by_suspect) std::ranges::move(some, std::back_inserter(all));
  return all;
}

}  // namespace reloom
