#include "verify/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace reloom {
namespace {

// The sum of (a - a_centre)(b - b_centre), in lanes that the compiler can vectorise.
double product_sum(std::span<const float> a, double a_centre, std::span<const float> b,
                   double b_centre) {
  constexpr size_t kLanes = 8;
  std::array<double, kLanes> sums{};
  size_t i = 0;
  for (; i + kLanes <= a.size(); i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      sums[lane] += (a[i + lane] - a_centre) * (b[i + lane] - b_centre);
    }
  }
  double total = 0;
  for (; i < a.size(); ++i) total += (a[i] - a_centre) * (b[i] - b_centre);
  for (const double sum : sums) total += sum;
  return total;
}

// As a logarithm. Weight decay alone shrinks a rarely used expert by a few percent.
constexpr double kLeastScale = 0.09;

// The ratio of the lengths, if the vectors are parallel enough for it to stand out.
std::optional<double> clear_ratio(double aa, double bb, double ab, size_t count) {
  if (aa == 0 || bb == 0 || count < 3) return std::nullopt;
  const double residual = std::sqrt(std::max(1 - ab * ab / (aa * bb), 0.0));
  const double ratio = std::copysign(std::sqrt(aa / bb), ab);
  // Among few values, noise lies along the vector itself by chance.
  const double caution = count < 8 ? 100 : std::max(2.0, 15 / std::sqrt(count - 1));
  const double distance = ratio < 0 ? 1 : std::abs(std::log(ratio));
  if (residual > 0.5 || distance < std::max(caution * residual, kLeastScale)) return std::nullopt;
  return ratio;
}

}  // namespace

Sample::Sample(std::span<const float> values) : values_(values.begin(), values.end()) {
  for (const float value : values) mean_ += value;
  mean_ /= static_cast<double>(values.size());
  spread_ = std::sqrt(product_sum(values, mean_, values, mean_));
}

double Sample::correlation(const Sample& other) const {
  if (*this == other) return 1;
  if (spread_ == 0 || other.spread_ == 0) return 0;
  return product_sum(values_, mean_, other.values_, other.mean_) / (spread_ * other.spread_);
}

double Sample::squared_distance(const Sample& other) const {
  double sum = 0;
  for (size_t i = 0; i < values_.size(); ++i) sum += std::pow(values_[i] - other.values_[i], 2);
  return sum;
}

std::optional<double> Sample::scale_from(const Sample& other) const {
  const auto ratio_about = [&](double centre, double other_centre) {
    return clear_ratio(product_sum(values_, centre, values_, centre),
                       product_sum(other.values_, other_centre, other.values_, other_centre),
                       product_sum(values_, centre, other.values_, other_centre), values_.size());
  };
  // About the means as well, or a shift of norm weights, which are all near 1, would pass for one.
  const bool constant = spread_ == 0 && other.spread_ == 0;
  return constant || ratio_about(mean_, other.mean_) ? ratio_about(0, 0) : std::nullopt;
}

float Sample::shift_from(const Sample& other) const {
  constexpr double kSlack = 0.2;
  const double gap = mean_ - other.mean_;
  const auto count = static_cast<double>(values_.size());
  const double scatter = std::sqrt(std::max(squared_distance(other) / count - gap * gap, 0.0));
  // A norm near 1 that was doubled moves as far, but spreads its values too.
  const bool spreads = scale_from(other) && spread_ != 0 && other.spread_ != 0;
  if (std::abs(std::abs(gap) - 1) > kSlack || scatter > kSlack || spreads) return 0;
  // So does one that was zeroed or started afresh, but it has lost what told its values apart.
  if (spread_ == 0 && other.spread_ != 0) return 0;
  return gap > 0 ? 1 : -1;
}

double significance(double correlation, size_t count) {
  // Closer to 1 than this, bf16 rounding alone moves a correlation.
  constexpr double kClosest = 1 - 1e-6;
  if (count <= 3) return 0;
  return std::atanh(std::clamp(correlation, -kClosest, kClosest)) * std::sqrt(count - 3);
}

}  // namespace reloom
