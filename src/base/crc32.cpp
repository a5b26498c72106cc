#include "base/crc32.h"

#ifdef RELOOM_ISAL
#include <isa-l/crc.h>
#else
#include <libdeflate.h>
#endif
#include <zlib.h>

namespace reloom {

std::uint32_t crc32(std::span<const std::byte> bytes) {
#ifdef RELOOM_ISAL
  return crc32_gzip_refl(0, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
#else
  return libdeflate_crc32(0, bytes.data(), bytes.size());
#endif
}

std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::int64_t second_length) {
  return static_cast<std::uint32_t>(crc32_combine(first, second, second_length));
}

}  // namespace reloom
