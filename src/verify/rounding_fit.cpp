#include "verify/rounding_fit.h"

#include <algorithm>
#include <cmath>

#include "verify/compensation.h"

namespace reloom {
namespace {

// A line in the order of its runs.
class Runs {
 public:
  explicit Runs(const Quantized& way) : way_(way) {}

  void take(std::span<const float> line) {
    values = line;
    if (way_.places.empty()) return;
    moved_.clear();
    for (const int64_t place : way_.places) moved_.push_back(line[static_cast<size_t>(place)]);
    values = moved_;
  }

  void bound(float more_slack = 0) {
    Leeway leeway = way_.leeway;
    leeway.slack += more_slack;
    low.resize(values.size());
    high.resize(values.size());
    bound_levels(values, way_.block, leeway, low.data(), high.data());
  }

  std::span<const float> values;
  std::vector<float> low;
  std::vector<float> high;

 private:
  const Quantized& way_;
  std::vector<float> moved_;
};

// bitsandbytes gives each block's peak the outermost level, and only then rounds the block's scale.
// This moves `exact` by as much as that did.
void follow_rounded_scales(const Quantized& way, std::span<const float> levels,
                           std::span<float> exact) {
  const auto block = static_cast<size_t>(way.block);
  for (size_t first = 0; first < exact.size(); first += block) {
    const std::span<float> values = exact.subspan(first, block);
    const float stored = peak_of(levels.subspan(first, block));
    const float peak = peak_of(values);
    if (peak == 0 || std::abs(stored - peak) > way.scale_error) continue;
    for (float& value : values) value *= stored / peak;
  }
}

// Scales `exact` by least squares, and gives how far off the factor may be.
float fit_row(std::span<const float> levels, std::span<float> exact, std::vector<float>& factors) {
  // Clipping shrinks a row.
  constexpr double kBias = 0.03;
  double products = 0;
  double squares = 0;
  for (size_t at = 0; at < exact.size(); ++at) {
    products += double{levels[at]} * exact[at];
    squares += double{exact[at]} * exact[at];
  }
  const double factor = factors.emplace_back(static_cast<float>(products / squares));
  double noise = 0;
  for (size_t at = 0; at < exact.size(); ++at) {
    exact[at] *= factors.back();
    noise += std::pow(double{levels[at] - exact[at]} * exact[at], 2);
  }
  return static_cast<float>(kBias + 5 * std::sqrt(noise) / (factor * products));
}

// Levels a step apart both border on the value between them, but no two roundings move a whole run
// by one amount. A wrong zero point does.
bool has_shifted_run(std::span<const float> first, std::span<const float> second) {
  constexpr auto kRun = static_cast<size_t>(kLevelRun);
  for (size_t start = 0; start < first.size(); start += kRun) {
    const float shift = first[start] - second[start];
    bool varies = false;
    size_t at = start;
    for (; at < start + kRun && std::abs(first[at] - second[at] - shift) < std::abs(shift) / 8;
         ++at) {
      varies |= first[at] != first[start];
    }
    if (at == start + kRun && varies) return true;
  }
  return false;
}

}  // namespace

RoundingFit fit_rounding(const MatrixAt& rounded, const Quantized& way, const MatrixAt& exact,
                         const Prescaling& prescaling) {
  constexpr float kMostDoubt = 0.3F;
  MatrixLines rounded_lines(rounded, way.along);
  MatrixLines exact_lines(exact, way.along);
  Runs levels(way);
  Runs values(way);
  Compensation compensation(way, rounded_lines.length());
  RoundingFit fit;
  for (int64_t index = 0; index < rounded_lines.count(); ++index) {
    const std::span<const float> line = rounded_lines.line(index);
    const std::span<float> other = exact_lines.line(index);
    for (size_t at = 0; at < prescaling.columns.size(); ++at) other[at] /= prescaling.columns[at];
    float doubt = 0;
    if (prescaling.free_rows) {
      doubt = fit_row(line, other, fit.row_factors);
      // It is NaN for a row of zeros.
      if (!(doubt <= kMostDoubt && fit.row_factors.back() > 0)) return fit;
      fit.row_doubt = std::max(fit.row_doubt, doubt);
    }
    if (way.scale_error > 0) follow_rounded_scales(way, line, other);
    levels.take(line);
    levels.bound(doubt + prescaling.doubt);
    values.take(other);
    if (count_above(levels.low, values.values.data()) == 0 &&
        count_above(values.values, levels.high.data()) == 0) {
      continue;
    }
    if (!fit.stray_line) fit.stray_line = index;
    const BoundedLine bounded{levels.values, levels.low, levels.high};
    if (prescaling.free_rows || !compensation.add(bounded, values.values)) return fit;
  }
  if (!fit.stray_line) {
    fit.kind = RoundingFit::Kind::kNearest;
  } else if (compensation.is_shown(rounded_lines.count())) {
    fit.kind = RoundingFit::Kind::kCompensated;
  }
  return fit;
}

bool have_one_origin(const std::array<MatrixAt, 2>& matrices,
                     const std::array<const Quantized*, 2>& ways) {
  if (ways[0]->along != ways[1]->along || ways[0]->regrouped || ways[1]->regrouped) return false;
  std::array lines = {MatrixLines(matrices[0], ways[0]->along),
                      MatrixLines(matrices[1], ways[1]->along)};
  std::array runs = {Runs(*ways[0]), Runs(*ways[1])};
  for (int64_t index = 0; index < lines[0].count(); ++index) {
    for (size_t side = 0; side < 2; ++side) {
      runs[side].take(lines[side].line(index));
      runs[side].bound();
    }
    const auto& [first, second] = runs;
    if (count_above(first.low, second.high.data()) != 0 ||
        count_above(second.low, first.high.data()) != 0 ||
        has_opposite_orders(first.values, second.values.data()) ||
        has_shifted_run(first.values, second.values)) {
      return false;
    }
  }
  return true;
}

}  // namespace reloom
