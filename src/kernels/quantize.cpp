#include "kernels/quantize.h"

#include "base/error.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/quantize.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

#include "kernels/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

void sum_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  scalar::add_survival(base, tuned, quantized, sums);
}

#else

void sum_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  Floats updates = hn::Zero(kFloats);
  Floats left = hn::Zero(kFloats);
  int64_t at = 0;
  for (; at + kLanes <= std::ssize(base); at += kLanes) {
    const Floats start = hn::LoadU(kFloats, base.data() + at);
    const Floats update = hn::LoadU(kFloats, tuned + at) - start;
    updates = hn::MulAdd(update, update, updates);
    left = hn::MulAdd(update, hn::LoadU(kFloats, quantized + at) - start, left);
  }
  sums.update += sum_of(updates);
  sums.left += sum_of(left);
  scalar::add_survival(base.subspan(at), tuned + at, quantized + at, sums);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(sum_survival);

void require_encodable(const SourceLines& in, std::int64_t block) {
  if ((in.encoding != Encoding::kBF16 && in.encoding != Encoding::kF32) || in.length % block != 0) {
    fail("cannot encode lines of {} {} values", in.length, name_of(in.encoding));
  }
}

void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  HWY_DYNAMIC_DISPATCH(sum_survival)(base, tuned, quantized, sums);
}

}  // namespace reloom
#endif
