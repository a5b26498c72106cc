#pragma once

#include <cstddef>
#include <cstdint>

// Where two buffers differ, bit for bit.
namespace reloom {

constexpr size_t kMostCompared = 8192;  // Bytes in one call, so that both sides stay in the cache.
constexpr size_t kSpareOffsets = 4;

// Writes the offset in bytes of each element that differs, in order, and returns their number.
// Elements have 1, 2, 4 or 8 bytes. `offsets` has room for all of them and kSpareOffsets more.
size_t find_differences(const std::byte* before, const std::byte* after, size_t size, size_t width,
                        std::uint16_t* offsets);

namespace scalar {

size_t find_differences(const std::byte* before, const std::byte* after, size_t size, size_t width,
                        std::uint16_t* offsets);

}  // namespace scalar
}  // namespace reloom
