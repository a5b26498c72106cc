#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/fp8.h"
#include "kernels/quantize_scalar.h"

namespace reloom::scalar {

using std::int32_t;
using std::int64_t;

bool find_block_peaks(const SourceLines& in, int64_t width, float* peaks) {
  for (int64_t begin = 0; begin < in.length; begin += width) {
    const int64_t size = std::min(width, in.length - begin);
    int32_t largest = 0;
    for (int64_t line = 0; line < in.count; ++line) {
      largest = std::max(largest, largest_of(values_of(in, line, begin, size)));
    }
    if (largest >= kUnencodable) return false;
    *peaks++ = std::bit_cast<float>(largest);
  }
  return true;
}

void encode_fp8(const SourceLines& in, const Fp8Scales& scales, const Lines<std::byte>& codes,
                Loss* loss) {
  for (int64_t line = 0; line < in.count; ++line) {
    for (int64_t index = 0; const float value : values_of(in, line, 0, in.length)) {
      const float scale = scales.values[index / scales.width];
      const int code = nearest_code(fp8_magnitudes(), std::abs(value) / scale);
      if (loss != nullptr) add_loss(value, fp8_magnitudes()[code] * scale, *loss);
      codes.line(line)[index++] = static_cast<std::byte>(code | (std::signbit(value) ? 128 : 0));
    }
  }
}

float fp8_error(const SourceLines& line, float scale) {
  std::array<HalfSums, 2> sums{};
  for (size_t index = 0; const float value : values_of(line, 0, 0, line.length)) {
    const float quotient = value * (1 / scale);
    int exponent = 0;
    const float steps = std::round(16 * std::frexp(quotient, &exponent));
    const float error = quotient - std::ldexp(steps, exponent - 4);
    sums[index % 2][index % kFp8ErrorSums / 2] += error * error;
    ++index;
  }
  return add_sums(sums);
}

void decode_fp8(std::span<const std::byte> codes, const Fp8Scales& scales, std::byte* out) {
  for (int64_t index = 0; const std::byte byte : codes) {
    const int code = std::to_integer<int>(byte) % 128;
    const float magnitude = code == kFp8Nan ? std::numeric_limits<float>::quiet_NaN()
                                            : static_cast<float>(fp8_magnitudes()[code]);
    const float value = (std::to_integer<int>(byte) < 128 ? magnitude : -magnitude) *
                        scales.values[index++ / scales.width];
    std::memcpy(out, &value, sizeof(value));
    out += sizeof(value);
  }
}

}  // namespace reloom::scalar
