#include "verify/compensation.h"

#include <algorithm>
#include <cmath>

namespace reloom {
namespace {

constexpr auto kRun = static_cast<size_t>(kLevelRun);

bool strays(const BoundedLine& line, std::span<const float> exact, size_t at) {
  return !(exact[at] >= line.low[at] && exact[at] <= line.high[at]);
}

// Zeros in the place of values that are several steps from zero.
bool has_lost_run(const BoundedLine& line, std::span<const float> exact) {
  for (size_t first = 0; first < exact.size(); first += kRun) {
    size_t lost = 0;
    size_t at = first;
    for (; at < first + kRun && line.levels[at] == 0; ++at) {
      lost += std::abs(exact[at]) > 2 * line.high[at] ? 1 : 0;
    }
    if (at == first + kRun && lost >= kRun / 4) return true;
  }
  return false;
}

// A wrong zero point gives a group's errors one amount in common. In a trained model, GPTQ's own
// have little more than half in common.
bool has_shifted_group(const BoundedLine& line, std::span<const float> exact) {
  constexpr size_t kGroup = 2 * kRun;
  constexpr double kMostShared = 0.75;
  for (size_t first = 0; first + kGroup <= exact.size(); first += kGroup) {
    double sum = 0;
    double squares = 0;
    size_t strayed = 0;
    for (size_t at = first; at < first + kGroup; ++at) {
      const double error = line.levels[at] - exact[at];
      sum += error;
      squares += error * error;
      strayed += strays(line, exact, at) ? 1 : 0;
    }
    if (2 * strayed >= kGroup && sum * sum > kMostShared * kGroup * squares) return true;
  }
  return false;
}

}  // namespace

Compensation::Compensation(const Quantized& way, int64_t length)
    : way_(way),
      any_order_(way.codec != nullptr && way.codec->compensated),
      columns_(static_cast<size_t>(length)),
      calm_(length) {}

bool Compensation::add(const BoundedLine& line, std::span<const float> exact) {
  if (way_.ladder == nullptr || (way_.along != kColumn && way_.codec == nullptr)) return false;
  double errors = 0;
  double squares = 0;
  for (size_t at = 0; at < exact.size(); ++at) {
    Column& column = columns_[way_.places.empty() ? at : static_cast<size_t>(way_.places[at])];
    const double value = exact[at];
    const double error = line.levels[at] - value;
    errors += error * error;
    squares += value * value;
    column.squares += value * value;
    column.products += error * value;
    column.product_squares += error * value * error * value;
    if (!strays(line, exact, at)) continue;
    ++strays_;
    calm_ -= column.strays++ == 0 ? 1 : 0;
  }
  ++lines_;
  errors_ += errors;
  squares_ += squares;
  worst_ = std::max(worst_, errors / squares);
  return (any_order_ ? calm_ > 0 : columns_.front().strays == 0) && !has_lost_run(line, exact) &&
         !has_shifted_group(line, exact);
}

bool Compensation::is_shown(int64_t lines) const {
  // Rounding to 2 bits leaves a quarter, in squares.
  constexpr double kMostError = 0.5;
  constexpr double kMostUnevenness = 16;
  const auto length = static_cast<double>(columns_.size());
  const double rate = static_cast<double>(strays_) / (static_cast<double>(lines) * length);
  const double luck =
      std::pow(1 - std::min(rate, 1.0), lines) * (columns_.front().strays != 0 ? length : 1);
  const bool everywhere = 10 * lines_ >= 9 * lines && 4 * calm_ <= std::ssize(columns_);
  return everywhere && luck < (any_order_ ? 0.05 : 1e-4) &&
         worst_ <= std::min(kMostError, kMostUnevenness * errors_ / squares_) &&
         !has_column_factors() && !has_foreign_column() && !has_spared_shard();
}

// Scaled columns stray too, but for those whose factor is near 1. Their errors follow the values.
bool Compensation::has_column_factors() const {
  double apart = 0;
  double products = 0;
  for (const Column& column : columns_) {
    if (column.squares > 0) apart += column.products * column.products / column.squares;
    products += column.products;
  }
  const double by_chance = 3 / static_cast<double>(lines_);
  return apart - products * products / squares_ > (0.03 + by_chance) * errors_;
}

// GPTQ may push errors onto a column that are larger than its values, but it leaves those in it. A
// column of zeros, or another's, has lost them.
bool Compensation::has_foreign_column() const {
  constexpr double kStandardErrors = 5;
  return std::ranges::any_of(columns_, [&](const Column& column) {
    return 4 * column.strays > lines_ && 2 * std::abs(column.products) > column.squares &&
           std::abs(column.products) > kStandardErrors * std::sqrt(column.product_squares);
  });
}

// GPTQ's strays set in little by little. Where some ranks' columns are stale and another's are not,
// they set in at once.
bool Compensation::has_spared_shard() const {
  const double usual = static_cast<double>(strays_) / static_cast<double>(columns_.size());
  const auto is_stormy = [&](size_t first) {
    int64_t count = 0;
    for (const Column& column : std::span(columns_).subspan(first, kRun)) count += column.strays;
    return count >= 2 * kLevelRun && 2 * static_cast<double>(count) >= usual * kLevelRun;
  };
  size_t calm_from = 0;
  for (size_t at = 0; at <= columns_.size(); ++at) {
    if (at < columns_.size() && columns_[at].strays == 0) continue;
    if (at - calm_from >= kRun && ((at + kRun <= columns_.size() && is_stormy(at)) ||
                                   (calm_from >= kRun && is_stormy(calm_from - kRun)))) {
      return true;
    }
    calm_from = at + 1;
  }
  return false;
}

}  // namespace reloom
