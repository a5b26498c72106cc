#include <array>
#include <cstring>

#include "kernels/keyed_sum.h"

namespace reloom::scalar {

std::uint64_t sum_products(const std::byte* data, std::span<const std::uint32_t> keys) {
  std::uint64_t sum = 0;
  for (size_t at = 0; at < keys.size(); at += 2) {
    std::array<std::uint32_t, 2> words{};
    std::memcpy(words.data(), data + at * sizeof(std::uint32_t), sizeof words);
    sum += std::uint64_t{words[0] + keys[at]} * (words[1] + keys[at + 1]);
  }
  return sum;
}

}  // namespace reloom::scalar
