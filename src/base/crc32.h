#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace reloom {

// The CRC-32 of zip files.
std::uint32_t crc32(std::span<const std::byte> bytes);

// The CRC of two runs of bytes joined, from the CRC of each.
std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::int64_t second_length);

}  // namespace reloom
