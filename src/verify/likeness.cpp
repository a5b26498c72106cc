#include "verify/likeness.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>

#include "base/stop_point.h"
#include "base/text.h"
#include "kernels/kernels.h"
#include "verify/causes.h"
#include "verify/tiles.h"

namespace reloom {
namespace {

// To bring a correlation this low, an update must be 1.7 times as large as the weights.
constexpr double kLeastKinship = 0.5;
// One foreign line in 64, such as one head's, leaves a tile at 0.984. MXFP4 leaves it above 0.99.
constexpr double kNoForeignLines = 0.989;
// Training does not make the largest magnitude this many times larger.
constexpr double kMostGrowth = 16;
// Shorter ones are unlike by chance.
constexpr int64_t kShortestLine = 16;
constexpr int64_t kShortestVector = 32;
// For tiles. More would only speed up sides that are stored in opposite orders.
constexpr int64_t kMostTileMemory = 40 * kMiB;

struct Fault {
  std::string_view cause;
  std::string detail;
};

// Sums over a row or a column of the two sides.
struct Line {
  std::array<double, 2> sum{};
  std::array<double, 2> squares{};
  double products = 0;

  void add(double x, double y) {
    sum[0] += x;
    sum[1] += y;
    squares[0] += x * x;
    squares[1] += y * y;
    products += x * y;
  }
  [[nodiscard]] double distance() const { return squares[0] + squares[1] - 2 * products; }
  [[nodiscard]] double cosine() const {
    return squares[0] > 0 && squares[1] > 0 ? products / std::sqrt(squares[0] * squares[1]) : 0;
  }
};

// All that is known of one expert's share, once it has been read again.
struct Survey {
  std::vector<Line> rows;
  std::vector<Line> columns;
  std::array<float, 2> peak{};

  void add(const Region& region, bool transposed, const Sides& sides) {
    const Range outer = region[transposed ? kColumn : kRow];
    const Range inner = region[transposed ? kRow : kColumn];
    Line* along = (transposed ? columns : rows).data() + outer.begin;
    Line* across = (transposed ? rows : columns).data() + inner.begin;
    std::array<std::vector<float>, 2> values;
    for (int64_t line = 0; line < outer.size; ++line) {
      for (size_t side = 0; side < 2; ++side) {
        values[side].resize(static_cast<size_t>(inner.size));
        const Values part = sides[side].part(line * inner.size, inner.size);
        std::ignore =
            convert_lines({plain_encoding(part.dtype), {{part.data}}, {}, 1, part.count},
                          DType::kF32, {{reinterpret_cast<std::byte*>(values[side].data())}});
      }
      Line own = along[line];
      for (size_t i = 0; i < values[0].size(); ++i) {
        own.add(values[0][i], values[1][i]);
        across[i].add(values[0][i], values[1][i]);
        peak = {std::max(peak[0], std::abs(values[0][i])),
                std::max(peak[1], std::abs(values[1][i]))};
      }
      along[line] = own;
    }
  }

  // About each column's mean. The rows of a trained embedding have so much in common that they
  // would correlate in any order.
  [[nodiscard]] Moments moments() const {
    const auto length = static_cast<double>(rows.size());
    const double share = std::ssize(rows) >= kShortestLine ? 1 / length : 0;
    Moments all{.count = length * static_cast<double>(columns.size())};
    for (const Line& column : columns) {
      for (size_t side = 0; side < 2; ++side) {
        all.squares[side] += column.squares[side] - column.sum[side] * column.sum[side] * share;
      }
      all.products += column.products - column.sum[0] * column.sum[1] * share;
    }
    return all;
  }
};

std::optional<Fault> judge_matrix(const Moments& moments) {
  if (moments.correlation() >= kLeastKinship) return std::nullopt;
  return Fault{cause::kUnrelated, fmt::format("correlation {:.2f}, and no known arrangement fits",
                                              moments.correlation())};
}

// A vector may begin as a constant, and then training decides all of its spread. But training adds
// to what was there, so the wider side still holds the narrower one, at about its full size.
std::optional<Fault> judge_vector(const Parameter& parameter, const Moments& moments) {
  constexpr double kLeastDeviation = 0.05;
  constexpr double kStandardErrors = 6;
  // Load balancing sets a router's correction, whatever it was.
  if ((parameter.use == Use::kRouter && parameter.bias && parameter.keep_f32) ||
      moments.count < kShortestVector)
    return std::nullopt;
  const auto [narrow, wide] = std::minmax(moments.squares[0], moments.squares[1]);
  const double r = moments.correlation();
  if (r >= kLeastKinship || narrow < moments.count * kLeastDeviation * kLeastDeviation ||
      std::sqrt(narrow / wide) - r < kStandardErrors * std::sqrt((1 - r * r) / moments.count)) {
    return std::nullopt;
  }
  return judge_matrix(moments);
}

std::optional<Fault> judge_peaks(const Parameter& parameter, const std::array<float, 2>& peak) {
  // A bias may begin at zero.
  const double low = std::max<double>(std::min(peak[0], peak[1]), parameter.is_matrix() ? 0 : 1);
  if (std::max(peak[0], peak[1]) <= kMostGrowth * low) return std::nullopt;
  return Fault{cause::kOutOfRange,
               fmt::format("magnitudes up to {:.3g} in the first, and {:.3g} in the second",
                           peak[0], peak[1])};
}

// Those unlike their counterparts, that moved twice as far as the calmer lines did and half as far
// as a line is long. Noise alone makes a faint line unlike its counterpart.
std::vector<int64_t> foreign_lines(std::span<const Line> lines) {
  std::vector<double> distances;
  std::array<double, 2> squares{};
  for (const Line& line : lines) {
    distances.push_back(line.distance());
    for (size_t side = 0; side < 2; ++side) squares[side] += line.squares[side];
  }
  const auto calm = distances.begin() + std::ssize(distances) / 4;
  std::ranges::nth_element(distances, calm);
  const double usual = std::min(squares[0], squares[1]) / static_cast<double>(lines.size());
  const double far = std::max(4 * *calm, usual / 4);
  const auto is_unlike = [&](size_t index) {
    return index < lines.size() && lines[index].distance() > far &&
           lines[index].cosine() < kLeastKinship;
  };
  std::vector<int64_t> foreign;
  for (size_t index = 0; index < lines.size(); ++index) {
    // Training can revive a faint line, but a rank's share is a run of them.
    const double fainter = std::ranges::min(lines[index].squares);
    const bool faint = fainter > 0 && fainter < usual / 4;
    if (is_unlike(index) && (!faint || (is_unlike(index - 1) && is_unlike(index + 1)))) {
      foreign.push_back(static_cast<int64_t>(index));
    }
  }
  return foreign;
}

// How many foreign lines make a fault. A rank's share or a head is more than this, and the tokens
// that a fine-tune starts afresh are fewer.
int64_t fewest_foreign(const Parameter& parameter, Axis axis, int64_t lines) {
  if (axis == kRow && parameter.use == Use::kRouter) return 1;
  const bool tokens = parameter.use == Use::kEmbedding || parameter.use == Use::kHead;
  return axis == kRow && tokens ? ceil_div(lines, 10) : ceil_div(lines, 64);
}

std::optional<Fault> judge_lines(const Parameter& parameter, const Survey& survey) {
  for (const Axis axis : {kRow, kColumn}) {
    if (parameter.size[axis == kRow ? kColumn : kRow] < kShortestLine) continue;
    const std::vector<int64_t> foreign = foreign_lines(axis == kRow ? survey.rows : survey.columns);
    if (std::ssize(foreign) < fewest_foreign(parameter, axis, parameter.size[axis])) continue;
    return Fault{cause::kUnrelated,
                 fmt::format("in {} of {} {}, from {} to {}", foreign.size(), parameter.size[axis],
                             axis == kRow ? "rows" : "columns", foreign.front(), foreign.back())};
  }
  return std::nullopt;
}

std::optional<Fault> judge(const Parameter& parameter, const Survey& survey) {
  if (auto fault = judge_peaks(parameter, survey.peak)) return fault;
  if (!parameter.is_matrix()) return judge_vector(parameter, survey.moments());
  if (auto fault = judge_matrix(survey.moments())) return fault;
  return judge_lines(parameter, survey);
}

// One expert's share of a pair.
struct Suspect {
  size_t pair = 0;
  int64_t expert = 0;
  std::optional<Fault> fault{};
};

void read_again(CheckedReader& first, CheckedReader& second, std::span<const ParameterPair> pairs,
                std::span<Suspect> suspects, Runner& runner) {
  const Model& model = first.source().model();
  int64_t lines = 0;
  for (const Suspect& suspect : suspects) {
    const auto& size = model[pairs[suspect.pair].first].size;
    if (!suspect.fault) lines = std::max(lines, size[kRow] + size[kColumn]);
  }
  if (lines == 0) return;
  const int64_t memory = std::min(runner.memory(), kMostTileMemory);
  const int count = runner.workers_for(memory / 4 + 2 * Gatherer::kScratch +
                                       lines * int64_t{sizeof(Line) + 2 * sizeof(double)});
  std::vector<Worker> firsts = make_workers(count, first);
  std::vector<Worker> seconds = make_workers(count, second);
  runner.for_each(suspects.size(), count, [&](size_t index, size_t worker) {
    Suspect& suspect = suspects[index];
    if (suspect.fault) return;
    const Parameter& parameter = model[pairs[suspect.pair].first];
    Survey survey{std::vector<Line>(static_cast<size_t>(parameter.size[kRow])),
                  std::vector<Line>(static_cast<size_t>(parameter.size[kColumn]))};
    const Tiling tiling(first.source(), second.source(), pairs[suspect.pair], suspect.expert,
                        memory);
    for (size_t number = 0; number < tiling.size(); ++number) {
      stop_point();
      const Tile tile = tiling.tile(number);
      visit_sides(tile, {&firsts[worker], &seconds[worker]},
                  [&](const Stretch& stretch, const Sides& sides) {
                    survey.add(stretch.region, tile.transposed, sides);
                  });
    }
    suspect.fault = judge(parameter, survey);
  });
}

std::vector<Suspect> find_suspects(const Model& model, std::span<const ParameterPair> pairs,
                                   std::span<const Difference> differences,
                                   const Explained& explained) {
  std::vector<Suspect> suspects;
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const Difference& difference = differences[pair];
    if (difference.rounded_to || !difference.is_ordinary()) continue;
    const Parameter& parameter = model[pairs[pair].first];
    const auto values = static_cast<double>(parameter.size[kRow] * parameter.size[kColumn]);
    for (int64_t expert = 0; expert < std::ssize(difference.experts); ++expert) {
      const auto& [differs, moments, lowest] = difference.experts[static_cast<size_t>(expert)];
      // One row of a router is a whole expert's, and leaves the rest close.
      const bool close = lowest >= kNoForeignLines && parameter.use != Use::kRouter;
      if (!differs || close || explained(pairs[pair], expert)) continue;
      Suspect& suspect = suspects.emplace_back(Suspect{pair, expert});
      if (parameter.is_matrix() && moments.count == values) suspect.fault = judge_matrix(moments);
    }
  }
  return suspects;
}

}  // namespace

std::vector<std::vector<Finding>> find_unlike(CheckedReader& first, CheckedReader& second,
                                              std::span<const ParameterPair> pairs,
                                              std::span<const Difference> differences,
                                              const Explained& explained, Runner& runner) {
  const Model& model = first.source().model();
  std::vector<Suspect> suspects = find_suspects(model, pairs, differences, explained);
  read_again(first, second, pairs, suspects, runner);

  struct Sign {
    std::string detail;  // The first expert's.
    std::vector<int64_t> experts{};
  };
  std::map<std::pair<size_t, std::string_view>, Sign> signs;
  for (const auto& [pair, expert, fault] : suspects) {
    if (!fault) continue;
    signs.try_emplace({pair, fault->cause}, Sign{fault->detail})
        .first->second.experts.push_back(expert);
  }
  std::vector<std::vector<Finding>> findings(pairs.size());
  for (const auto& [key, sign] : signs) {
    const Parameter& parameter = model[pairs[key.first].first];
    findings[key.first].push_back({parameter.name, std::string(key.second),
                                   which_experts(parameter, sign.experts) + sign.detail});
  }
  return findings;
}

std::string which_experts(const Parameter& parameter, std::span<const int64_t> experts) {
  if (std::ssize(experts) == parameter.size[kExpert]) return "";
  return fmt::format("expert{} {}; ", experts.size() > 1 ? "s" : "", list_ranges(experts));
}

}  // namespace reloom
