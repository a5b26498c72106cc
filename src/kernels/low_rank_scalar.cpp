#include <cstring>

#include "kernels/low_rank.h"

namespace reloom::scalar {

void add_low_rank(const LowRank& update, const StoredLines& out, std::int64_t begin) {
  for (std::int64_t line = 0; line < out.count; ++line) {
    for (std::int64_t index = begin; index < out.length; ++index) {
      float sum = 0;
      for (std::int64_t k = 0; k < update.rank; ++k) {
        sum += update.left[k * update.left_stride + line] *
               update.right[k * update.right_stride + index];
      }
      std::byte* place = out.first + line * out.stride + index * std::int64_t{sizeof(float)};
      float value = 0;
      std::memcpy(&value, place, sizeof value);
      value += sum * update.scale;
      std::memcpy(place, &value, sizeof value);
    }
  }
}

}  // namespace reloom::scalar
