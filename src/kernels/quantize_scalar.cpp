#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>
#include <vector>

#include "base/made_once.h"
#include "kernels/float_bits.h"
#include "kernels/quantize.h"
#include "kernels/scalar.h"

namespace reloom::scalar {
namespace {

using std::int32_t;
using std::int64_t;

constexpr int kFp8Nan = 127;
constexpr std::array<double, 8> kFp4Magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

const std::array<double, kFp8Nan>& fp8_magnitudes() {
  return made_once([] {
    std::array<double, kFp8Nan> all{};
    for (int code = 0; code < kFp8Nan; ++code) {
      all[code] = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
    }
    return all;
  });
}

// Ties go to the even code.
int nearest_code(std::span<const double> magnitudes, double wanted) {
  const auto above = std::lower_bound(magnitudes.begin() + 1, magnitudes.end() - 1, wanted);
  const auto code = static_cast<int>(above - magnitudes.begin());
  const double middle = (above[-1] + above[0]) / 2;
  return wanted < middle || (wanted == middle && code % 2 == 1) ? code - 1 : code;
}

std::vector<float> values_of(const SourceLines& in, int64_t line, int64_t begin, int64_t size) {
  std::vector<float> values(static_cast<size_t>(size));
  std::ignore = convert_values(in, line, begin, begin + size, DType::kF32,
                               reinterpret_cast<std::byte*>(values.data()));
  return values;
}

int32_t largest_of(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<int32_t>(value) & kF32Magnitude);
  return largest;
}

void add_loss(double value, double magnitude, Loss& loss) {
  loss.values += value * value;
  loss.errors += (std::abs(value) - magnitude) * (std::abs(value) - magnitude);
}

}  // namespace

float fp8_scale(int32_t largest, bool power_of_two) {
  if (largest == 0) return 1;
  if (power_of_two) {
    // Up to 464 rounds to 448, so a significand above 464 / 256 carries into the exponent.
    const int32_t exponent = ((largest + 0x17FFFF) >> kF32Fraction) - 8;
    return std::bit_cast<float>(std::max(exponent, 1) << kF32Fraction);
  }
  return std::max(std::bit_cast<float>(largest) / kLargestFp8, std::numeric_limits<float>::min());
}

bool encode_mxfp4(const SourceLines& in, const Lines<std::byte>& codes,
                  const Lines<std::byte>& scales, Loss& loss) {
  for (int64_t line = 0; line < in.count; ++line) {
    for (int64_t block = 0; block < in.length / kMxfp4Block; ++block) {
      const std::vector<float> values = values_of(in, line, block * kMxfp4Block, kMxfp4Block);
      const int32_t largest = largest_of(values);
      if (largest >= kUnencodable) return false;
      const double scale = std::ldexp(1.0, mxfp4_scale(largest) - 127);
      scales.line(line)[block] = static_cast<std::byte>(mxfp4_scale(largest));
      std::byte* out = codes.line(line) + block * kMxfp4BlockBytes;
      std::fill_n(out, kMxfp4BlockBytes, std::byte{0});
      for (int index = 0; const float value : values) {
        const int code = nearest_code(kFp4Magnitudes, std::abs(value) / scale);
        add_loss(value, kFp4Magnitudes[code] * scale, loss);
        out[index / 2] |=
            static_cast<std::byte>((code | (std::signbit(value) ? 8 : 0)) << (index % 2 * 4));
        ++index;
      }
    }
  }
  return true;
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

void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  for (const double start : base) {
    const double update = *tuned++ - start;
    sums.update += update * update;
    sums.left += update * (*quantized++ - start);
  }
}

}  // namespace reloom::scalar
