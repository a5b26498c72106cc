#include "kernels/magnitude.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "kernels/float_bits.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/magnitude.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

// Without their sign, floats are in the order of their bits, and NaNs come after infinity.
template <typename Bits>
Bits largest_bits(std::span<const std::byte> values) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
  Bits largest = 0;
  size_t done = 0;
#if !RELOOM_SCALAR_TARGET
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr hn::ScalableTag<Bits> kBits;
  constexpr hn::ScalableTag<std::uint8_t> kBytes;
  constexpr size_t kVector = hn::MaxLanes(kBytes);
  // One core draws more from memory through several streams than through one.
  constexpr size_t kStreams = 4;
  const size_t length = values.size() / (kStreams * kVector) * kVector;
  const auto* from = reinterpret_cast<const std::uint8_t*>(values.data());
  const auto mask = hn::Set(kBits, kMagnitude);
  auto most = hn::Zero(kBits);
  for (size_t i = 0; i < length; i += kVector) {
    const auto first = hn::BitCast(kBits, hn::LoadU(kBytes, from + i)) & mask;
    const auto second = hn::BitCast(kBits, hn::LoadU(kBytes, from + i + length)) & mask;
    const auto third = hn::BitCast(kBits, hn::LoadU(kBytes, from + i + 2 * length)) & mask;
    const auto fourth = hn::BitCast(kBits, hn::LoadU(kBytes, from + i + 3 * length)) & mask;
    most = hn::Max(most, hn::Max(hn::Max(first, second), hn::Max(third, fourth)));
  }
  std::array<Bits, hn::MaxLanes(kBits)> lanes{};
  hn::StoreU(most, kBits, lanes.data());
  largest = std::ranges::max(lanes);
  done = kStreams * length;
#endif
  for (; done < values.size(); done += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &values[done], sizeof bits);
    largest = std::max(largest, static_cast<Bits>(bits & kMagnitude));
  }
  return largest;
}

std::int32_t largest_of(std::span<const std::byte> values, DType dtype) {
  return dtype == DType::kF32 ? largest_bits<std::int32_t>(values)
                              : largest_bits<std::int16_t>(values);
}

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(largest_of);

float largest_magnitude(std::span<const std::byte> values, DType dtype) {
  if (!is_weight_dtype(dtype) || std::ssize(values) % size_of(dtype) != 0) {
    fail("{} bytes of {} are not weights", values.size(), name_of(dtype));
  }
  const std::int32_t bits = HWY_DYNAMIC_DISPATCH(largest_of)(values, dtype);
  if (dtype == DType::kF32) return std::bit_cast<float>(bits);
  if (dtype == DType::kBF16) return std::bit_cast<float>(bits << kBF16Dropped);
  if (bits < kF16LeadingOne) return std::ldexp(static_cast<float>(bits), -kF16UnitExponent);
  const std::int32_t wide = bits << kF16Dropped;
  return std::bit_cast<float>(bits < kF16Infinity ? wide + kF16Rebias : wide | kF32Infinity);
}

}  // namespace reloom
#endif
