#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/fp4.h"
#include "kernels/quantize_scalar.h"

namespace reloom::scalar {
namespace {

using std::int64_t;
using Kind = Fp4Scales::Kind;

float factor_of(int byte, const Fp4Scales& scales) {
  if (scales.kind == Kind::kPowerOfTwo) return std::ldexp(1.F, byte - 127);
  const float magnitude = byte % 128 == kFp8Nan ? std::numeric_limits<float>::quiet_NaN()
                                                : static_cast<float>(fp8_magnitudes()[byte % 128]);
  const float scale = byte < 128 ? magnitude : -magnitude;
  return scales.kind == Kind::kDivided ? scale / scales.global : scale * scales.global;
}

int within_range(int byte, const Fp4Scales& scales) {
  return scales.kind == Kind::kPowerOfTwo ? std::max(byte, 0) : std::clamp(byte, 1, kFp8Nan - 1);
}

int nearest_byte(float largest, const Fp4Scales& scales) {
  if (scales.kind == Kind::kPowerOfTwo) {
    // The least that brings it below 7, from where it rounds to 6 at most.
    return largest == 0 ? 0 : within_range(std::ilogb(largest / 7.0) + 128, scales);
  }
  const float wanted =
      std::abs(scales.kind == Kind::kDivided ? largest / kLargestFp4 * scales.global
                                             : largest / (kLargestFp4 * scales.global));
  if (!(wanted < kLargestFp8)) return kFp8Nan - 1;
  return within_range(nearest_code(fp8_magnitudes(), wanted), scales);
}

// The norm of the errors, in units, when the largest magnitude is `top` of them.
float norm_of_errors(std::span<const float> values, float largest, float top) {
  const auto ratio = std::lrint(top < kFp4QuotientLimit ? top : kFp4QuotientLimit);
  int64_t sum = 0;
  for (const float value : values) {
    const auto fraction = std::lrint(std::abs(value) * (kFp4Fractions / largest));
    const double quotient = static_cast<double>((fraction * ratio + (1 << 14)) >> 15);
    const double error =
        quotient - kFp4Unit * kFp4Magnitudes[nearest_code(kFp4Magnitudes, quotient / kFp4Unit)];
    sum += static_cast<int64_t>(error * error);
  }
  return std::sqrt(static_cast<float>(sum));
}

int searched_byte(std::span<const float> values, float largest, const Fp4Scales& scales) {
  const int nearest = nearest_byte(largest, scales);
  if (largest < kFp4LeastSearched) return nearest;
  const auto top_of = [&](int byte) {
    return largest / std::abs(factor_of(byte, scales)) * kFp4Unit;
  };
  int best = nearest;
  float least = (norm_of_errors(values, largest, top_of(best)) - kFp4Doubt) / top_of(best);
  using Steps = std::span<const std::int32_t>;
  for (const int step :
       scales.kind == Kind::kPowerOfTwo ? Steps(kMxfp4Steps) : Steps(kNvfp4Steps)) {
    const int byte = within_range(nearest + step, scales);
    const float top = top_of(byte);
    const float error = (norm_of_errors(values, largest, top) + kFp4Doubt) / top;
    if (top < kFp4MostQuotient && error < least) {
      best = byte;
      least = error;
    }
  }
  return best;
}

void write_codes(std::span<const float> values, float factor, std::byte* out, Loss* loss) {
  std::fill_n(out, values.size() / 2, std::byte{0});
  for (int index = 0; const float value : values) {
    const float quotient = factor == 0 ? value * 0 : value / factor;
    const int code = nearest_code(kFp4Magnitudes, std::abs(quotient));
    if (loss != nullptr) add_loss(value, kFp4Magnitudes[code] * std::abs(factor), *loss);
    out[index / 2] |=
        static_cast<std::byte>((code | (std::signbit(quotient) ? 8 : 0)) << (index % 2 * 4));
    ++index;
  }
}

}  // namespace

bool encode_fp4(const SourceLines& in, const Fp4Scales& scales, Fp4Choice choice,
                const Fp4Planes& out, Loss* loss) {
  const int64_t size = scales.block();
  for (int64_t line = 0; line < in.count; ++line) {
    for (int64_t block = 0; block < in.length / size; ++block) {
      const std::vector<float> values = values_of(in, line, block * size, size);
      if (largest_of(values) >= kUnencodable) return false;
      const auto largest = std::bit_cast<float>(largest_of(values));
      std::byte& byte = out.scales.line(line)[block];
      if (choice != Fp4Choice::kGiven) {
        byte = static_cast<std::byte>(choice == Fp4Choice::kSearched
                                          ? searched_byte(values, largest, scales)
                                          : nearest_byte(largest, scales));
      }
      const float factor = factor_of(std::to_integer<int>(byte), scales);
      if (!std::isfinite(factor)) return false;
      write_codes(values, factor, out.codes.line(line) + block * size / 2, loss);
    }
  }
  return true;
}

void decode_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                  std::byte* out) {
  for (int64_t index = 0; index < std::ssize(bytes) * kNvfp4Block; ++index) {
    const int code = std::to_integer<int>(codes[index / 2]) >> (index % 2 * 4) & 15;
    const auto magnitude = static_cast<float>(kFp4Magnitudes[code % 8]);
    const float value = (code < 8 ? magnitude : -magnitude) *
                        factor_of(std::to_integer<int>(bytes[index / kNvfp4Block]), scales);
    std::memcpy(out + index * 4, &value, sizeof(value));
  }
}

}  // namespace reloom::scalar
