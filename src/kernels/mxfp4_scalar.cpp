#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/mxfp4.h"
#include "kernels/quantize_scalar.h"

namespace reloom::scalar {

using std::int32_t;
using std::int64_t;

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

}  // namespace reloom::scalar
