#include "verify/quantized.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "verify/folding.h"
#include "verify/rounding_fit.h"

namespace reloom {
namespace {

// Where the two share their scales, codes that training moved by a step would pass for two
// roundings of values halfway between.
bool may_have_one_origin(const Difference& difference, const Parameter& parameter) {
  return 3 * difference.count >= parameter.values();
}

std::string describe_stray(const Parameter& parameter, int64_t expert, const Quantized& way,
                           int64_t line) {
  return fmt::format("rounding to {} does not explain {}{} {}", way.ladder->precision,
                     parameter.per_expert ? fmt::format("expert {}, ", expert) : "",
                     way.along == kColumn ? "row" : "column", line);
}

Quantizing judge_expert(const std::array<MatrixAt, 2>& matrices, const Difference& difference) {
  const Parameter& parameter = matrices[0].source->model()[matrices[0].parameter];
  const Moments& moments = difference.experts[static_cast<size_t>(matrices[0].expert)].moments;
  if (is_mostly_a_factor(moments)) return {};
  const double typical = typical_magnitude(moments);
  // A side that is stored quantized goes first, which mostly spares searching the other's values.
  const size_t lead = matrices[0].coded() == nullptr && matrices[1].coded() != nullptr ? 1 : 0;
  std::array<std::vector<Quantized>, 2> ways;
  Quantizing found;
  for (const size_t side : {lead, 1 - lead}) {
    ways[side] = ways_quantized(matrices[side], typical);
    for (const Quantized& way : ways[side]) {
      const RoundingFit fit = fit_rounding(matrices[side], way, matrices[1 - side]);
      if (fit) {
        const bool compensated = fit.kind == RoundingFit::Kind::kCompensated;
        return {true, way.ladder->bits,
                fmt::format("to {}{}", way.ladder->precision,
                            compensated ? ", with errors compensated" : "")};
      }
      if (found.detail.empty() && way.codec != nullptr && fit.stray_line) {
        found.detail = describe_stray(parameter, matrices[0].expert, way, *fit.stray_line);
      }
    }
  }
  if (ways[0].empty() || ways[1].empty() || !may_have_one_origin(difference, parameter)) {
    return found;
  }
  const Ladder& first = *ways[0].front().ladder;
  const Ladder& second = *ways[1].front().ladder;
  if (!have_one_origin(matrices, {ways[0].data(), ways[1].data()})) return found;
  return {
      true, std::min(first.bits, second.bits),
      fmt::format("to {} in the first and to {} in the second", first.precision, second.precision)};
}

}  // namespace

bool is_mostly_a_factor(const Moments& moments) {
  constexpr double kBf16Factor = 1.0 / 128;
  const double off = std::abs(std::sqrt(moments.squares[0] / moments.squares[1]) - 1);
  return off > kBf16Factor && off * off > 2 * (1 - std::pow(moments.correlation(), 2));
}

double typical_magnitude(const Moments& moments) {
  const auto mean_square = [&](size_t side) {
    return moments.squares[side] / moments.count + moments.mean[side] * moments.mean[side];
  };
  return moments.count > 0 ? std::sqrt(std::min(mean_square(0), mean_square(1))) : 0;
}

std::vector<Quantizing> find_quantizing(CheckedReader& first, CheckedReader& second,
                                        std::span<const ParameterPair> pairs,
                                        std::span<const Difference> differences, Runner& runner) {
  std::vector<std::pair<size_t, int64_t>> due;
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const Difference& difference = differences[pair];
    if (!first.source().model()[pairs[pair].first].is_matrix() || difference.rounded_to ||
        !difference.is_ordinary()) {
      continue;
    }
    for (int64_t expert = 0; expert < std::ssize(difference.experts); ++expert) {
      if (difference.experts[static_cast<size_t>(expert)].differs) due.emplace_back(pair, expert);
    }
  }
  const int count = runner.workers_for(kFitMemory);
  std::vector<Worker> firsts = make_workers(count, first);
  std::vector<Worker> seconds = make_workers(count, second);
  std::vector<Quantizing> by_expert(due.size());
  // One expert refutes it for all. Those before it still run, so the same one is always reported.
  std::vector<std::atomic<size_t>> refuted_by(pairs.size());
  for (std::atomic<size_t>& index : refuted_by) index = SIZE_MAX;
  runner.for_each(due.size(), count, [&](size_t index, size_t worker) {
    const auto [pair, expert] = due[index];
    if (refuted_by[pair] < index) return;
    by_expert[index] =
        judge_expert({{{&first.source(), pairs[pair].first, expert, &firsts[worker]},
                       {&second.source(), pairs[pair].second, expert, &seconds[worker]}}},
                     differences[pair]);
    if (!by_expert[index].explains) refuted_by[pair] = index;
  });
  firsts.clear();
  seconds.clear();

  std::vector<Quantizing> found(pairs.size());
  for (size_t index = 0; index < due.size(); ++index) {
    Quantizing& all = found[due[index].first];
    const bool is_first = index == 0 || due[index - 1].first != due[index].first;
    if (is_first || (all.explains && !by_expert[index].explains)) all = by_expert[index];
  }
  find_folding({&first, &second}, pairs, differences, found, runner);
  return found;
}

}  // namespace reloom
