#include "kernels/low_rank.h"

#include <algorithm>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/low_rank.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

void add_update(const LowRank& update, const StoredLines& out) {
  scalar::add_low_rank(update, out);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::Repartition<std::uint8_t, decltype(kFloats)> kBytes;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
// So many values of each line of `right` stay in the first cache while the lines go by.
constexpr int64_t kPanel = 256;
constexpr int kGroup = 4;

// Eight sums at once hide the time that each addition takes. They stay in registers only if the
// loops over them are unrolled.
template <int kLines, int kVectors>
HWY_INLINE void add_tile(const LowRank& update, const StoredLines& out, int64_t line,
                         int64_t index) {
  constexpr int kSums = kLines * kVectors;
  hn::Vec<decltype(kFloats)> sums[kSums];
#pragma GCC unroll 8
  for (auto& sum : sums) sum = hn::Zero(kFloats);
  const float* left = update.left + line;
  const float* right = update.right + index;
  for (int64_t k = 0; k < update.rank; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < kSums; ++i) {
      const auto product =
          hn::Mul(hn::Set(kFloats, left[k * update.left_stride + i / kVectors]),
                  hn::LoadU(kFloats, right + k * update.right_stride + i % kVectors * kLanes));
      sums[i] = hn::Add(sums[i], product);
    }
  }
  const auto scale = hn::Set(kFloats, update.scale);
#pragma GCC unroll 8
  for (int i = 0; i < kSums; ++i) {
    auto* place = reinterpret_cast<std::uint8_t*>(out.first) + (line + i / kVectors) * out.stride +
                  (index + i % kVectors * kLanes) * int64_t{sizeof(float)};
    const auto value = hn::BitCast(kFloats, hn::LoadU(kBytes, place));
    hn::StoreU(hn::BitCast(kBytes, hn::Add(value, hn::Mul(sums[i], scale))), kBytes, place);
  }
}

template <int kLines>
HWY_INLINE void add_panel(const LowRank& update, const StoredLines& out, int64_t line,
                          int64_t index, int64_t end) {
  constexpr int kVectors = 8 / kLines;
  for (; index + kVectors * kLanes <= end; index += kVectors * kLanes) {
    add_tile<kLines, kVectors>(update, out, line, index);
  }
  for (; index < end; index += kLanes) add_tile<kLines, 1>(update, out, line, index);
}

void add_update(const LowRank& given_update, const StoredLines& given_out) {
  // Copies, which a store of bytes cannot be taken to change.
  const LowRank update = given_update;
  const StoredLines out = given_out;
  const int64_t whole = out.length - out.length % kLanes;
  for (int64_t begin = 0; begin < whole; begin += kPanel) {
    const int64_t end = std::min(begin + kPanel, whole);
    int64_t line = 0;
    for (; line + kGroup <= out.count; line += kGroup) {
      add_panel<kGroup>(update, out, line, begin, end);
    }
    for (; line < out.count; ++line) add_panel<1>(update, out, line, begin, end);
  }
  scalar::add_low_rank(given_update, given_out, whole);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(add_update);

void add_low_rank(const LowRank& update, const StoredLines& out) {
  HWY_DYNAMIC_DISPATCH(add_update)(update, out);
}

}  // namespace reloom
#endif
