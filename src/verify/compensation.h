#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "verify/ladders.h"

namespace reloom {

// A quantized line in the order of its runs, with the bounds of what rounds to each value.
struct BoundedLine {
  std::span<const float> levels;
  std::span<const float> low;
  std::span<const float> high;
};

// GPTQ rounds the column that it takes first to the nearest levels, and moves the others ever
// further. Training moves them all. Without that column, the two could not be told apart.
class Compensation {
 public:
  Compensation(const Quantized& way, int64_t length);

  // For a line with values out of their bounds. False once it cannot be compensation.
  bool add(const BoundedLine& line, std::span<const float> exact);
  // Once all those are added, of so many lines.
  [[nodiscard]] bool is_shown(int64_t lines) const;

 private:
  // Sums over the lines that were added.
  struct Column {
    int64_t strays = 0;
    double squares = 0;          // Of the exact values.
    double products = 0;         // Of each with its error.
    double product_squares = 0;  // What the square of that sum comes to by chance.
  };

  [[nodiscard]] bool has_column_factors() const;
  [[nodiscard]] bool has_foreign_column() const;
  [[nodiscard]] bool has_spared_shard() const;

  const Quantized& way_;
  bool any_order_;
  std::vector<Column> columns_;
  int64_t calm_;  // The columns that have not strayed.
  int64_t strays_ = 0;
  // These are of the lines with strays.
  int64_t lines_ = 0;
  double errors_ = 0;
  double squares_ = 0;
  double worst_ = 0;
};

}  // namespace reloom
