#include "verify/low_rank_products.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <span>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "adapters/factor_stack.h"

namespace reloom {
namespace {

// Also the length of each partial sum, which keeps the error of a long one small.
constexpr int64_t kStretch = 1024;

using FactorOf = const Factor* ExpertUpdate::*;

// A stretch of the indices of some products' factors, with a line for each step of their ranks.
class RankLines {
 public:
  RankLines(std::span<const ExpertUpdate> products, FactorOf side, FactorCache& cache)
      : products_(products), side_(side), cache_(cache) {
    for (const ExpertUpdate& product : products)
      count_ += static_cast<size_t>((product.*side)->rank);
  }

  [[nodiscard]] size_t count() const { return count_; }
  [[nodiscard]] std::span<const float> operator[](size_t line) const {
    return std::span(values_).subspan(line * length_, length_);
  }

  // Moves on to the next stretch. After the last it gives false, and starts again.
  bool next() {
    const int64_t length = std::min(kStretch, (products_.front().*side_)->length - first_);
    if (length == 0) {
      first_ = 0;
      return false;
    }
    length_ = static_cast<size_t>(length);
    values_.resize(count_ * length_);
    float* to = values_.data();
    for (const ExpertUpdate& product : products_) {
      const Factor& factor = *(product.*side_);
      copy_factor(factor, {product.expert, 1}, {first_, length}, {to, 0, 1, length}, cache_);
      to += factor.rank * length;
    }
    first_ += length;
    return true;
  }

 private:
  std::span<const ExpertUpdate> products_;
  FactorOf side_;
  FactorCache& cache_;
  size_t count_ = 0;
  size_t length_ = 0;
  int64_t first_ = 0;
  std::vector<float> values_;
};

// Products of floats are exact in double.
double exact_dot(std::span<const float> x, std::span<const float> y) {
  constexpr size_t kLanes = 8;
  std::array<double, kLanes> sums{};
  size_t i = 0;
  for (; i + kLanes <= x.size(); i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      sums[lane] += static_cast<double>(x[i + lane]) * y[i + lane];
    }
  }
  double sum = 0;
  for (; i < x.size(); ++i) sum += static_cast<double>(x[i]) * y[i];
  for (const double part : sums) sum += part;
  return sum;
}

// Its lower triangle, row by row.
std::vector<double> gram_of(RankLines lines) {
  std::vector<double> gram(lines.count() * (lines.count() + 1) / 2);
  while (lines.next()) {
    for (size_t i = 0, at = 0; i < lines.count(); ++i) {
      for (size_t j = 0; j <= i; ++j) gram[at++] += exact_dot(lines[i], lines[j]);
    }
  }
  return gram;
}

// For one product or two. Also gives the sum of the squares of all their terms, each by itself.
std::pair<ProductSums, double> sums_from_grams(std::span<const ExpertUpdate> products,
                                               FactorCache& cache) {
  const std::vector<double> rows = gram_of({products, &ExpertUpdate::rows, cache});
  const std::vector<double> columns = gram_of({products, &ExpertUpdate::columns, cache});
  const auto of_first = static_cast<size_t>(products.front().rows->rank);
  const auto scale_of_line = [&](size_t line) {
    return (line < of_first ? products.front() : products.back()).scale;
  };
  long double aa = 0;
  long double bb = 0;
  long double ab = 0;
  double alone = 0;
  for (size_t i = 0, at = 0; at < rows.size(); ++i) {
    for (size_t j = 0; j <= i; ++j, ++at) {
      const double term = rows[at] * columns[at] * scale_of_line(i) * scale_of_line(j);
      if (i == j) alone += term;
      if (i >= of_first && j < of_first) {
        ab += term;
      } else {
        (i < of_first ? aa : bb) += i == j ? term : 2 * term;
      }
    }
  }
  const auto not_below_zero = [](long double sum) {
    return std::max(static_cast<double>(sum), 0.0);
  };
  return {{not_below_zero(aa), not_below_zero(bb), static_cast<double>(ab),
           not_below_zero(aa + bb - 2 * ab)},
          alone};
}

ProductSums sums_from_values(std::span<const ExpertUpdate, 2> products, FactorCache& cache) {
  RankLines rows(products, &ExpertUpdate::rows, cache);
  RankLines columns(products, &ExpertUpdate::columns, cache);
  const auto of_first = static_cast<size_t>(products[0].rows->rank);
  ProductSums sums;
  std::array<std::vector<double>, 2> values;
  const auto add_row = [&](size_t row) {
    for (std::vector<double>& line : values) line.assign(columns[0].size(), 0);
    for (size_t k = 0; k < rows.count(); ++k) {
      const double weight = rows[k][row];
      double* to = values[k < of_first ? 0 : 1].data();
      for (const float value : columns[k]) *to++ += weight * value;
    }
    ProductSums own;
    for (size_t i = 0; i < values[0].size(); ++i) {
      const double a = values[0][i] * products[0].scale;
      const double b = values[1][i] * products[1].scale;
      own += {a * a, b * b, a * b, (a - b) * (a - b)};
    }
    sums += own;
  };
  while (rows.next()) {
    while (columns.next()) {
      for (size_t row = 0; row < rows[0].size(); ++row) add_row(row);
    }
  }
  return sums;
}

// A digest of each line, or 0 for one of zeros.
std::vector<size_t> digests_of(RankLines lines) {
  std::vector<size_t> digests(lines.count());
  for (size_t stretch = 1; lines.next(); ++stretch) {
    for (size_t k = 0; k < lines.count(); ++k) {
      const std::span<const float> line = lines[k];
      if (std::ranges::all_of(line, [](float value) { return value == 0; })) continue;
      const std::string_view bytes{reinterpret_cast<const char*>(line.data()), line.size_bytes()};
      constexpr size_t kOdd = 0x9e3779b97f4a7c15;
      digests[k] =
          std::rotl((digests[k] + stretch) * kOdd, 29) ^ std::hash<std::string_view>{}(bytes);
    }
  }
  return digests;
}

std::vector<std::tuple<size_t, size_t, double>> terms_of(const ExpertUpdate& product,
                                                         FactorCache& cache) {
  const std::vector<size_t> rows = digests_of({{&product, 1}, &ExpertUpdate::rows, cache});
  const std::vector<size_t> columns = digests_of({{&product, 1}, &ExpertUpdate::columns, cache});
  std::vector<std::tuple<size_t, size_t, double>> terms;
  for (size_t k = 0; k < rows.size(); ++k) {
    if (rows[k] != 0 && columns[k] != 0) terms.emplace_back(rows[k], columns[k], product.scale);
  }
  std::ranges::sort(terms);
  return terms;
}

}  // namespace

ProductSums& ProductSums::operator+=(const ProductSums& other) {
  aa += other.aa;
  bb += other.bb;
  ab += other.ab;
  apart += other.apart;
  return *this;
}

bool have_same_terms(const ExpertUpdate& a, const ExpertUpdate& b, FactorCache& cache) {
  return terms_of(a, cache) == terms_of(b, cache);
}

ProductSums measure_products(const ExpertUpdate& a, const ExpertUpdate& b, FactorCache& cache) {
  const std::array products = {a, b};
  const auto [sums, alone] = sums_from_grams(products, cache);
  // A Gram matrix is exact relative to the terms, which may be far larger than their sum.
  constexpr double kMostCancelled = 8;
  return alone <= kMostCancelled * (sums.aa + sums.bb) ? sums : sums_from_values(products, cache);
}

double energy_of(const ExpertUpdate& product, FactorCache& cache) {
  const auto [sums, alone] = sums_from_grams({&product, 1}, cache);
  return sums.aa > 1e-6 * alone ? sums.aa : measure_products(product, product, cache).aa;
}

}  // namespace reloom
