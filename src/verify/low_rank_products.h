#pragma once

#include <cstdint>

#include "adapters/factor.h"

namespace reloom {

// One expert's update: scale * rows * columns^T.
struct ExpertUpdate {
  const Factor* rows = nullptr;
  const Factor* columns = nullptr;
  int64_t expert = 0;  // As the factors number it.
  double scale = 1;

  [[nodiscard]] ExpertUpdate transposed() const { return {columns, rows, expert, scale}; }
};

// Sums over the values a and b of two products.
struct ProductSums {
  double aa = 0;
  double bb = 0;
  double ab = 0;
  double apart = 0;  // Of (a - b) squared.

  ProductSums& operator+=(const ProductSums& other);
};

// Whether they are sums of the same terms, in any order and apart from terms that are zero. It
// multiplies nothing.
bool have_same_terms(const ExpertUpdate& a, const ExpertUpdate& b, FactorCache& cache);

// From the factors' Gram matrices, and only where their terms cancel each other from the products.
// Either way, `apart` is good to about 1e-14 of `aa` and `bb`.
ProductSums measure_products(const ExpertUpdate& a, const ExpertUpdate& b, FactorCache& cache);

// The sum of its squares.
double energy_of(const ExpertUpdate& product, FactorCache& cache);

}  // namespace reloom
