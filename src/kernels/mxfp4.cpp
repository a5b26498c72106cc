#include "kernels/mxfp4.h"

#include <array>

#include "kernels/float_bits.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/mxfp4.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

#include "kernels/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool to_mxfp4(const SourceLines& in, const Lines<std::byte>& codes, const Lines<std::byte>& scales,
              Loss& loss) {
  return scalar::encode_mxfp4(in, codes, scales, loss);
}

#else

template <int kSize>
HWY_INLINE bool mxfp4_block(const std::byte* from, std::byte* codes, std::byte& scale,
                            Squares& squares) {
  constexpr int kVectors = kMxfp4BlockBytes / kLanes;
  std::array<std::array<Words, 2>, kVectors> pairs;
  Words top = all(0);
  for (int v = 0; v < kVectors; ++v) {
    pairs[v] = load_pairs<kSize>(from + v * 2 * kLanes * kSize);
    top = hn::Max(top, hn::Max(pairs[v][0] & all(kF32Magnitude), pairs[v][1] & all(kF32Magnitude)));
  }
  const int32_t largest = hn::GetLane(hn::MaxOfLanes(kWords, top));
  if (HWY_UNLIKELY(largest >= scalar::kUnencodable)) return false;
  const int32_t exponent = scalar::mxfp4_scale(largest);
  scale = static_cast<std::byte>(exponent);
  const Floats inverse = as_floats(all((254 - exponent) << kF32Fraction));
  // At scale 0 this is 0 and not 2^-127, which no square could show.
  const Floats factor = as_floats(all(exponent << kF32Fraction));
  for (int v = 0; v < kVectors; ++v) {
    std::array<Words, 2> nibbles;
    HWY_UNROLL(2)
    for (int odd = 0; odd < 2; ++odd) {
      const Floats magnitude = as_floats(pairs[v][odd] & all(kF32Magnitude));
      const Rounded rounded = round_to<1, 0>(magnitude * inverse);
      squares.add(magnitude, rounded.magnitude, factor);
      nibbles[odd] = rounded.code | (hn::ShiftRight<28>(pairs[v][odd]) & all(8));
    }
    store_codes(nibbles[0] | hn::ShiftLeft<4>(nibbles[1]), codes + v * kLanes);
  }
  return true;
}

template <int kSize>
bool mxfp4_lines(const SourceLines& in, const Lines<std::byte>& codes,
                 const Lines<std::byte>& scales, Loss& loss) {
  const int64_t blocks = in.length / kMxfp4Block;
  Squares squares{hn::Zero(kFloats), hn::Zero(kFloats)};
  for (int64_t line = 0; line < in.count; ++line) {
    const std::byte* from = in.values.line(line);
    std::byte* to = codes.line(line);
    std::byte* scale = scales.line(line);
    for (int64_t block = 0; block < blocks; ++block) {
      if (!mxfp4_block<kSize>(from + block * kMxfp4Block * kSize, to + block * kMxfp4BlockBytes,
                              scale[block], squares)) {
        return false;
      }
    }
  }
  squares.add_to(loss);
  return true;
}

bool to_mxfp4(const SourceLines& in, const Lines<std::byte>& codes, const Lines<std::byte>& scales,
              Loss& loss) {
  return (in.encoding == Encoding::kF32 ? mxfp4_lines<4> : mxfp4_lines<2>)(in, codes, scales, loss);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(to_mxfp4);

bool encode_mxfp4(const SourceLines& in, const Lines<std::byte>& codes,
                  const Lines<std::byte>& scales, Loss& loss) {
  require_encodable(in, kMxfp4Block);
  return HWY_DYNAMIC_DISPATCH(to_mxfp4)(in, codes, scales, loss);
}

}  // namespace reloom
#endif
