#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/float_bits.h"
#include "kernels/fp8.h"
#include "kernels/quantize_scalar.h"

namespace reloom::scalar {

using std::int32_t;
using std::int64_t;

float fp8_scale(int32_t largest, bool power_of_two) {
  if (largest == 0) return 1;
  if (power_of_two) {
    // Up to 464 rounds to 448, so a significand above 464 / 256 carries into the exponent.
    const int32_t exponent = ((largest + 0x17FFFF) >> kF32Fraction) - 8;
    return std::bit_cast<float>(std::max(exponent, 1) << kF32Fraction);
  }
  return std::max(std::bit_cast<float>(largest) / kLargestFp8, std::numeric_limits<float>::min());
}

bool encode_fp8(const SourceLines& in, const Fp8Rule& rule, const Lines<std::byte>& codes,
                std::byte* scales, Loss* loss) {
  for (int64_t begin = 0; begin < in.length; begin += rule.width) {
    const int64_t width = std::min(rule.width, in.length - begin);
    int32_t largest = 0;
    for (int64_t line = 0; line < in.count; ++line) {
      largest = std::max(largest, largest_of(values_of(in, line, begin, width)));
    }
    if (largest >= kUnencodable) return false;
    const float scale = fp8_scale(largest, rule.power_of_two);
    std::memcpy(scales + begin / rule.width * sizeof scale, &scale, sizeof scale);
    for (int64_t line = 0; line < in.count; ++line) {
      std::byte* out = codes.line(line) + begin;
      for (const float value : values_of(in, line, begin, width)) {
        const int code = nearest_code(fp8_magnitudes(), std::abs(value) / scale);
        if (loss != nullptr) add_loss(value, fp8_magnitudes()[code] * scale, *loss);
        *out++ = static_cast<std::byte>(code | (std::signbit(value) ? 128 : 0));
      }
    }
  }
  return true;
}

void decode_fp8(const Fp8Run& run, std::byte* out) {
  for (int64_t index = 0; const std::byte byte : run.codes) {
    const int code = std::to_integer<int>(byte) % 128;
    const float magnitude = code == kFp8Nan ? std::numeric_limits<float>::quiet_NaN()
                                            : static_cast<float>(fp8_magnitudes()[code]);
    const float value = (std::to_integer<int>(byte) < 128 ? magnitude : -magnitude) *
                        run.scales[index++ / run.width];
    std::memcpy(out, &value, sizeof(value));
    out += sizeof(value);
  }
}

}  // namespace reloom::scalar
