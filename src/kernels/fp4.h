#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/quantize.h"

// E2M1 codes, two to a byte and the low nibble first, with a scale byte for each block.
namespace reloom {

constexpr std::int64_t kNvfp4Block = 16;
constexpr float kLargestFp4 = 6;

// What a scale byte stands for.
struct Fp4Scales {
  enum class Kind : std::uint8_t {
    kPowerOfTwo,  // MXFP4.
    kDivided,     // NVFP4: E4M3, over `global`.
    kMultiplied,  // NVFP4: E4M3, times `global`.
  };

  [[nodiscard]] std::int64_t block() const {
    return kind == Kind::kPowerOfTwo ? kMxfp4Block : kNvfp4Block;
  }

  Kind kind = Kind::kPowerOfTwo;
  float global = 1;
};

enum class Fp4Choice : std::uint8_t {
  kNearest,   // The scale follows from the block's largest magnitude.
  kSearched,  // Another takes its place if it is sure to leave less error.
  kGiven,     // Scales are read. One that is not finite can hold nothing.
};

struct Fp4Planes {
  Lines<std::byte> codes;
  Lines<std::byte> scales;
};

// Lines of whole blocks. `loss` may be null.
[[nodiscard]] bool encode_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice,
                              const Fp4Planes& out, Loss* loss);

// A block for each of `bytes`, to f32 at any alignment. convert_lines decodes MXFP4.
void decode_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                  std::byte* out);

namespace scalar {

[[nodiscard]] bool encode_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice,
                              const Fp4Planes& out, Loss* loss);
void decode_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                  std::byte* out);

// The rest is what the SIMD kernels share with these.

// The scale bytes that are tried, counted from the nearest. Those from 4 up bring the largest
// magnitude to 4 and not to 6. All other steps together would lower the error by 0.7%.
constexpr std::array<std::int32_t, 4> kNvfp4Steps = {-1, 1, 4, 5};
// A larger power of two has no value that the block could use and the nearest lacks.
constexpr std::array<std::int32_t, 1> kMxfp4Steps = {-1};

// The search counts in integers, so that every target agrees. A magnitude is a fraction of the
// block's largest in 15 bits, and its quotient by a scale is in these units.
constexpr float kFp4Fractions = 32767;
constexpr std::int32_t kFp4Unit = 1024;
// No scale is taken that puts the largest magnitude here or above, a third past the largest code.
constexpr float kFp4MostQuotient = 8 * kFp4Unit;
// Here the nearest scale's error is underrated, but no other is taken. It keeps sums in 32 bits.
constexpr float kFp4QuotientLimit = 12 * kFp4Unit;
// A quotient is off by less than 1.4 units, so the norm of a block's errors by less than this.
constexpr float kFp4Doubt = 8;
// Below this, a fraction's factor could overflow, and there is no search.
constexpr float kFp4LeastSearched = 0x1p-100F;

}  // namespace scalar
}  // namespace reloom
