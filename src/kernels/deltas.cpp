#include "kernels/deltas.h"

#include <array>
#include <bit>
#include <cstring>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/deltas.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

size_t compare(const std::byte* before, const std::byte* after, size_t size, size_t width,
               std::uint16_t* offsets) {
  return scalar::find_differences(before, after, size, width, offsets);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::uint16_t;
using std::uint64_t;
using std::uint8_t;

constexpr size_t kLine = 64;  // Bytes, which get a bit each.

// The bit of each differing element's first byte.
template <typename Element>
HWY_INLINE uint64_t differing(const std::byte* before, const std::byte* after) {
  constexpr hn::ScalableTag<uint8_t> kBytes;
  constexpr hn::ScalableTag<Element> kElements;
  constexpr size_t kVector = hn::MaxLanes(kBytes);
  uint64_t same = 0;
#pragma GCC unroll 4
  for (size_t at = 0; at < kLine; at += kVector) {
    const auto left = hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(before + at));
    const auto right = hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(after + at));
    const auto equal =
        hn::VecFromMask(kElements, hn::BitCast(kElements, left) == hn::BitCast(kElements, right));
    uint64_t bits = 0;
    hn::StoreMaskBits(kBytes, hn::MaskFromVec(hn::BitCast(kBytes, equal)),
                      reinterpret_cast<uint8_t*>(&bits));
    same |= bits << at;
  }
  constexpr uint64_t kFirstBytes = ~uint64_t{0} / ((1U << sizeof(Element)) - 1);
  return ~same & kFirstBytes;
}

// Changes fall at random, so a branch on one would mostly be mispredicted. Both loops write first,
// and then step past what was real.
template <typename Element>
size_t compare_lines(const std::byte* before, const std::byte* after, size_t size,
                     uint16_t* offsets) {
  std::array<uint64_t, kMostCompared / kLine> masks;
  std::array<uint16_t, kMostCompared / kLine> starts;
  size_t lines = 0;
  for (size_t at = 0; at < size; at += kLine) {
    const uint64_t mask = differing<Element>(before + at, after + at);
    masks[lines] = mask;
    starts[lines] = static_cast<uint16_t>(at);
    lines += mask != 0 ? 1 : 0;
  }
  size_t found = 0;
  for (size_t line = 0; line < lines; ++line) {
    uint64_t mask = masks[line];
    uint16_t* next = offsets + found;
    found += hwy::PopCount(mask);
    do {
#pragma GCC unroll 4
      for (size_t i = 0; i < kSpareOffsets; ++i) {
        *next++ = static_cast<uint16_t>(starts[line] + std::countr_zero(mask));
        mask &= mask - 1;
      }
    } while (mask != 0);
  }
  return found;
}

size_t compare(const std::byte* before, const std::byte* after, size_t size, size_t width,
               uint16_t* offsets) {
  const size_t whole = size / kLine * kLine;
  const auto lines = width == 1   ? compare_lines<uint8_t>
                     : width == 2 ? compare_lines<uint16_t>
                     : width == 4 ? compare_lines<std::uint32_t>
                                  : compare_lines<uint64_t>;
  const size_t found = lines(before, after, whole, offsets);
  const size_t rest =
      scalar::find_differences(before + whole, after + whole, size - whole, width, offsets + found);
  for (size_t i = found; i < found + rest; ++i) offsets[i] += static_cast<uint16_t>(whole);
  return found + rest;
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(compare);

size_t find_differences(const std::byte* before, const std::byte* after, size_t size, size_t width,
                        std::uint16_t* offsets) {
  return HWY_DYNAMIC_DISPATCH(compare)(before, after, size, width, offsets);
}

}  // namespace reloom
#endif
