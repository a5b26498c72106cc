#include "base/crc32.h"

#ifdef RELOOM_ISAL
#include <isa-l/crc.h>
#else
#include <libdeflate.h>
#endif

#include <array>

namespace reloom {
namespace {

// Polynomials over GF(2) are held reflected: bit 31 is x^0.
constexpr std::uint32_t kOne = 0x80000000;
constexpr std::uint32_t kModulus = 0xedb88320;

constexpr std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    product ^= b & (0U - (a >> 31));
    b = (b >> 1) ^ (kModulus & (0U - (b & 1)));
  }
  return product;
}

// Entry k moves a CRC past 2^k bytes: it is x^(8 * 2^k).
constexpr auto kShifts = [] {
  std::array<std::uint32_t, 63> shifts{kOne >> 8};
  for (size_t k = 1; k < shifts.size(); ++k) shifts[k] = multiply(shifts[k - 1], shifts[k - 1]);
  return shifts;
}();

}  // namespace

std::uint32_t crc32(std::span<const std::byte> bytes) {
#ifdef RELOOM_ISAL
  return crc32_gzip_refl(0, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
#else
  return libdeflate_crc32(0, bytes.data(), bytes.size());
#endif
}

std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::int64_t second_length) {
  for (size_t k = 0; second_length != 0; ++k, second_length >>= 1) {
    if ((second_length & 1) != 0) first = multiply(first, kShifts[k]);
  }
  return first ^ second;
}

}  // namespace reloom
