#include "patches/digests.h"

#include <algorithm>
#include <array>

#include "base/made_once.h"
#include "kernels/keyed_sum.h"
#include "kernels/reductions.h"

namespace reloom {
namespace {

// The keys stay in the nearest cache.
constexpr size_t kKeyedBytes = 4096;

struct alignas(64) BlockKeys {
  std::array<std::uint32_t, kKeyedBytes / sizeof(std::uint32_t)> words{};
};

BlockKeys make_keys() {
  BlockKeys keys;
  for (std::uint64_t index = 0; std::uint32_t & key : keys.words) {
    key = static_cast<std::uint32_t>(hash_at(index++, 0));
  }
  return keys;
}

}  // namespace

std::uint64_t hash_at(std::uint64_t index, std::uint64_t bits) {
  return hash_values({reinterpret_cast<const std::byte*>(&bits), 1, DType::kU64}, {{index, 0}})[0];
}

std::uint64_t digest_page(std::span<const std::byte> page) {
  const BlockKeys& keys = made_once([] { return make_keys(); });
  std::uint64_t digest = 0;
  std::uint64_t index = 0;
  for (; page.size() >= kKeyedBytes; page = page.subspan(kKeyedBytes)) {
    digest += hash_at(index++, sum_products(page.data(), keys.words));
  }
  if (page.empty()) return digest;
  std::array<std::byte, kKeyedBytes> last{};
  std::ranges::copy(page, last.begin());
  return digest + hash_at(index, sum_products(last.data(), keys.words));
}

}  // namespace reloom
