#include <algorithm>
#include <cstring>

#include "kernels/deltas.h"

namespace reloom::scalar {

size_t find_differences(const std::byte* before, const std::byte* after, size_t size, size_t width,
                        std::uint16_t* offsets) {
  constexpr size_t kWord = 8;
  size_t found = 0;
  for (size_t word = 0; word < size; word += kWord) {
    if (word + kWord <= size && std::memcmp(before + word, after + word, kWord) == 0) continue;
    for (size_t at = word; at < std::min(size, word + kWord); at += width) {
      if (std::memcmp(before + at, after + at, width) != 0) {
        offsets[found++] = static_cast<std::uint16_t>(at);
      }
    }
  }
  return found;
}

}  // namespace reloom::scalar
