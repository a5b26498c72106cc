#include "verify/rounding_fit.h"

#include <algorithm>
#include <cmath>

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

// GPTQ rounds the column that it takes first to the nearest levels, and moves the others ever
// further. Training moves them all. Without that column, the two could not be told apart.
class Compensation {
 public:
  Compensation(const Quantized& way, int64_t length)
      : way_(way),
        any_order_(way.codec != nullptr && way.codec->compensated),
        strayed_(static_cast<size_t>(length)),
        trends_(static_cast<size_t>(length)),
        calm_(length) {}

  // For a line with values out of their bounds. False once it cannot be compensation.
  bool add(const Runs& levels, std::span<const float> exact) {
    if (way_.ladder == nullptr || (way_.along != kColumn && way_.codec == nullptr)) return false;
    double errors = 0;
    double squares = 0;
    for (size_t at = 0; at < exact.size(); ++at) {
      const size_t column = way_.places.empty() ? at : static_cast<size_t>(way_.places[at]);
      const double value = exact[at];
      const double error = levels.values[at] - value;
      errors += error * error;
      squares += value * value;
      trends_[column].products += error * value;
      trends_[column].squares += value * value;
      if (value >= levels.low[at] && value <= levels.high[at]) continue;
      ++strays_;
      calm_ -= strayed_[column] ? 0 : 1;
      strayed_[column] = true;
    }
    ++lines_;
    errors_ += errors;
    squares_ += squares;
    worst_ = std::max(worst_, errors / squares);
    return !has_lost_run(levels, exact) && (any_order_ ? calm_ > 0 : !strayed_.front());
  }

  [[nodiscard]] bool is_shown(int64_t lines) const {
    // Rounding to 2 bits leaves a quarter, in squares.
    constexpr double kMostError = 0.5;
    constexpr double kMostUnevenness = 16;
    const auto length = static_cast<double>(strayed_.size());
    const double rate = static_cast<double>(strays_) / (static_cast<double>(lines) * length);
    const double luck = std::pow(1 - std::min(rate, 1.0), lines) * (strayed_.front() ? length : 1);
    const bool everywhere = 10 * lines_ >= 9 * lines && 4 * calm_ <= std::ssize(strayed_);
    return everywhere && !has_column_factors() && luck < (any_order_ ? 0.05 : 1e-4) &&
           worst_ <= std::min(kMostError, kMostUnevenness * errors_ / squares_);
  }

 private:
  struct Trend {
    double products = 0;
    double squares = 0;
  };

  // Scaled columns stray too, but for those whose factor is near 1. Their errors follow the values.
  [[nodiscard]] bool has_column_factors() const {
    double apart = 0;
    double products = 0;
    for (const Trend& trend : trends_) {
      if (trend.squares > 0) apart += trend.products * trend.products / trend.squares;
      products += trend.products;
    }
    const double by_chance = 3 / static_cast<double>(lines_);
    return apart - products * products / squares_ > (0.03 + by_chance) * errors_;
  }

  // Zeros in the place of values that are several steps from zero.
  static bool has_lost_run(const Runs& levels, std::span<const float> exact) {
    constexpr auto kRun = static_cast<size_t>(kLevelRun);
    for (size_t first = 0; first < exact.size(); first += kRun) {
      size_t lost = 0;
      size_t at = first;
      for (; at < first + kRun && levels.values[at] == 0; ++at) {
        lost += std::abs(exact[at]) > 2 * levels.high[at] ? 1 : 0;
      }
      if (at == first + kRun && lost >= kRun / 4) return true;
    }
    return false;
  }

  const Quantized& way_;
  bool any_order_;
  std::vector<bool> strayed_;  // By column.
  std::vector<Trend> trends_;
  int64_t calm_;  // The columns that have not strayed.
  int64_t strays_ = 0;
  // These are of the lines with strays.
  int64_t lines_ = 0;
  double errors_ = 0;
  double squares_ = 0;
  double worst_ = 0;
};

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
    levels.take(line);
    levels.bound(doubt + prescaling.doubt);
    values.take(other);
    if (count_above(levels.low, values.values.data()) == 0 &&
        count_above(values.values, levels.high.data()) == 0) {
      continue;
    }
    if (!fit.stray_line) fit.stray_line = index;
    if (prescaling.free_rows || !compensation.add(levels, values.values)) return fit;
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
