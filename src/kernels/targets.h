#pragma once

// Include this before any Highway header. Newer AVX-512 variants would only repeat the same code,
// and the kernels keep vectors in arrays, which scalable targets (SVE, RVV) forbid.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#endif

// True while compiling a target with no vector unit, which runs the scalar twins.
#define RELOOM_SCALAR_TARGET (HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128)
