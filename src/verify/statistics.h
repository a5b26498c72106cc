#pragma once

#include <optional>
#include <span>
#include <vector>

namespace reloom {

// A sample of values, made ready for correlating with others of its length.
class Sample {
 public:
  Sample() = default;
  explicit Sample(std::span<const float> values);

  [[nodiscard]] std::span<const float> values() const { return values_; }
  [[nodiscard]] double mean() const { return mean_; }
  [[nodiscard]] bool is_zero() const { return mean_ == 0 && spread_ == 0; }
  // Pearson's. It is 1 for equal samples, and otherwise 0 if either is constant.
  [[nodiscard]] double correlation(const Sample& other) const;
  [[nodiscard]] double squared_distance(const Sample& other) const;
  // The factor that takes `other` to this one, if it is too far from 1 for noise to explain.
  [[nodiscard]] std::optional<double> scale_from(const Sample& other) const;
  // 1 or -1, if this is `other` plus that, as closely as training leaves a norm. Otherwise 0.
  [[nodiscard]] float shift_from(const Sample& other) const;

  bool operator==(const Sample& other) const { return values_ == other.values_; }

 private:
  std::vector<float> values_;
  double mean_ = 0;
  double spread_ = 0;  // The root of the summed squares about the mean.
};

// How many standard errors a correlation of `count` values lies above 0, by Fisher's transform.
// The difference of two such scores tells whether one fit is really the better.
double significance(double correlation, size_t count);

}  // namespace reloom
