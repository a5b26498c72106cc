#include "source/indices.h"

#include <cmath>
#include <cstring>

namespace reloom {
namespace {

template <typename T>
double load_index(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof value);
  return static_cast<double>(value);
}

template <typename T>
void store_index(double value, std::byte* to) {
  const auto held = static_cast<T>(value);
  std::memcpy(to, &held, sizeof held);
}

}  // namespace

bool recode_index(const std::byte* from, DType from_dtype, std::byte* to, DType to_dtype) {
  constexpr double kLargestExact = 1 << 24;
  double value = from_dtype == DType::kI64 ? load_index<std::int64_t>(from) : 0;
  if (from_dtype == DType::kI32) value = load_index<std::int32_t>(from);
  if (from_dtype == DType::kF32) value = load_index<float>(from);
  if (value != std::trunc(value) || std::abs(value) > kLargestExact) return false;
  if (to_dtype == DType::kI64) store_index<std::int64_t>(value, to);
  if (to_dtype == DType::kI32) store_index<std::int32_t>(value, to);
  if (to_dtype == DType::kF32) store_index<float>(value, to);
  return true;
}

}  // namespace reloom
