#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "base/checked.h"

namespace reloom {

// A shape, a position or strides: one number for each axis, held inline.
class Dims {
 public:
  static constexpr size_t kMaxRank = 6;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);
  static Dims zeros(size_t rank);

  [[nodiscard]] size_t size() const { return rank_; }
  [[nodiscard]] bool empty() const { return rank_ == 0; }
  int64_t& operator[](size_t axis) { return values_[axis]; }
  int64_t operator[](size_t axis) const { return values_[axis]; }
  int64_t& back() { return values_[rank_ - 1]; }
  [[nodiscard]] int64_t back() const { return values_[rank_ - 1]; }
  [[nodiscard]] const int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const int64_t* end() const { return values_.data() + rank_; }
  // More than kMaxRank axes are an error.
  void push_back(int64_t value);

  friend bool operator==(const Dims& a, const Dims& b) { return std::ranges::equal(a, b); }
  friend bool operator<(const Dims& a, const Dims& b) {
    return std::ranges::lexicographical_compare(a, b);
  }

 private:
  std::array<int64_t, kMaxRank> values_{};
  size_t rank_ = 0;
};

// The number of elements. A negative size or an overflow is an error.
int64_t volume(const Dims& shape);
// In elements.
Dims row_major_strides(const Dims& shape);
// "[32, 2880]".
std::string to_string(const Dims& dims);

struct Box {
  Dims origin;
  Dims shape;

  static Box whole(const Dims& shape) { return {Dims::zeros(shape.size()), shape}; }
  // False too for another rank, or a negative origin or size.
  [[nodiscard]] bool lies_in(const Dims& outer) const;
  bool operator==(const Box&) const = default;
};

}  // namespace reloom
