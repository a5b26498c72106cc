#include "kernels/quantize_scalar.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

#include "base/made_once.h"
#include "kernels/float_bits.h"
#include "kernels/scalar.h"

namespace reloom::scalar {

using std::int32_t;
using std::int64_t;

const std::array<double, kFp8Nan>& fp8_magnitudes() {
  return made_once([] {
    std::array<double, kFp8Nan> all{};
    for (int code = 0; code < kFp8Nan; ++code) {
      all[code] = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
    }
    return all;
  });
}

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

void add_survival(std::span<const float> base, const float* tuned, const float* quantized,
                  Survival& sums) {
  for (const double start : base) {
    const double update = *tuned++ - start;
    sums.update += update * update;
    sums.left += update * (*quantized++ - start);
  }
}

}  // namespace reloom::scalar
