#include "kernels/keyed_sum.h"

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/keyed_sum.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

using std::uint32_t;
using std::uint64_t;

#if RELOOM_SCALAR_TARGET

uint64_t sum_products(const std::byte* data, std::span<const uint32_t> keys) {
  return scalar::sum_products(data, keys);
}

#else

namespace hn = hwy::HWY_NAMESPACE;

uint64_t sum_products(const std::byte* data, std::span<const uint32_t> keys) {
  constexpr hn::ScalableTag<std::uint8_t> kBytes;
  constexpr hn::ScalableTag<uint32_t> kWords;
  constexpr hn::ScalableTag<uint64_t> kLongs;
  auto sum = hn::Zero(kLongs);
#pragma GCC unroll 8
  for (size_t at = 0; at < keys.size(); at += hn::MaxLanes(kWords)) {
    const auto* from = reinterpret_cast<const std::uint8_t*>(data) + at * sizeof(uint32_t);
    const auto even = hn::BitCast(kWords, hn::LoadU(kBytes, from)) + hn::LoadU(kWords, &keys[at]);
    const auto odd = hn::BitCast(kWords, hn::ShiftRight<32>(hn::BitCast(kLongs, even)));
    sum = sum + hn::MulEven(even, odd);
  }
  return hn::GetLane(hn::SumOfLanes(kLongs, sum));
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(sum_products);

std::uint64_t sum_products(const std::byte* data, std::span<const std::uint32_t> keys) {
  return HWY_DYNAMIC_DISPATCH(sum_products)(data, keys);
}

}  // namespace reloom
#endif
