// What FP4's encoder and decoder share. Highway reads this again for each target.

#include <cstddef>

#include "kernels/float_bits.h"
#include "kernels/fp4.h"
#include "kernels/targets.h"

#if defined(RELOOM_FP4_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RELOOM_FP4_INL_H
#undef RELOOM_FP4_INL_H
#else
#define RELOOM_FP4_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/quantize-inl.h"

#if !RELOOM_SCALAR_TARGET
HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {

// A group is a block for each lane. So many are worked on at once.
constexpr size_t kMostGroups = 8;

HWY_INLINE Floats each(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Words bits_of(Floats values) { return hn::BitCast(kWords, values); }

HWY_INLINE Words load_bytes(const std::byte* from) {
  return hn::PromoteTo(kWords, hn::LoadU(kCodes, reinterpret_cast<const uint8_t*>(from)));
}

// For E4M3 bytes without a sign that are not NaN.
HWY_INLINE Floats nvfp4_factors(Words bytes, const Fp4Scales& scales) {
  const Words normal = hn::ShiftLeft<20>(bytes) + all((127 - 7) << kF32Fraction);
  const Words subnormal = bits_of(hn::ConvertTo(kFloats, bytes) * each(0x1p-9F));
  const Floats scale = as_floats(hn::IfThenElse(bytes < all(8), subnormal, normal));
  return scales.kind == Fp4Scales::Kind::kDivided ? scale / each(scales.global)
                                                  : scale * each(scales.global);
}

// Of bytes within the range that is chosen from.
template <size_t kBlock>
HWY_INLINE Floats chosen_factors(Words bytes, const Fp4Scales& scales) {
  if constexpr (kBlock == kNvfp4Block) return nvfp4_factors(bytes, scales);
  return as_floats(hn::Max(hn::ShiftLeft<kF32Fraction>(bytes), all(kF32LeadingOne / 2)));
}

// Of any bytes.
template <size_t kBlock>
HWY_INLINE Floats factors_of(Words bytes, const Fp4Scales& scales) {
  if constexpr (kBlock == kMxfp4Block) return chosen_factors<kBlock>(bytes, scales);
  const Words code = bytes & all(127);
  const Words magnitude = hn::IfThenElse(code == all(127), all(kBF16QuietNan << kBF16Dropped),
                                         bits_of(nvfp4_factors(code, scales)));
  return as_floats(magnitude ^ hn::ShiftLeft<24>(bytes & all(128)));
}

}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
