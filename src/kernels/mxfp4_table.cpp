#include "kernels/mxfp4_table.h"

#include <tuple>

#include "base/made_once.h"
#include "kernels/scalar.h"

namespace reloom {
namespace {

Mxfp4Table make_table(DType to) {
  Mxfp4Table table{};
  for (size_t scale = 0; scale < table.size(); ++scale) {
    Mxfp4Values& values = table[scale];
    for (size_t code = 0; code < values.low.size(); ++code) {
      const auto code_byte = static_cast<std::byte>(code);
      const auto scale_byte = static_cast<std::byte>(scale);
      const SourceLines in{Encoding::kMxfp4, {{&code_byte}}, {{&scale_byte}}, 1, 1};
      std::array<std::byte, 2> half{};
      std::ignore = scalar::convert_values(in, 0, 0, 1, to, half.data());
      values.low[code] = std::to_integer<std::uint8_t>(half[0]);
      values.high[code] = std::to_integer<std::uint8_t>(half[1]);
    }
  }
  return table;
}

}  // namespace

const Mxfp4Table& mxfp4_bf16_table() {
  return made_once([] { return make_table(DType::kBF16); });
}

const Mxfp4Table& mxfp4_f16_table() {
  return made_once([] { return make_table(DType::kF16); });
}

}  // namespace reloom
