#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// The NH hash, which costs a fraction of reading the bytes where a CRC costs as much again. Under
// random keys, two inputs have the same sum with a chance of at most 2^-32.
namespace reloom {

// Adds a key to each 32-bit word, and sums the 64-bit products of the pairs. All of it wraps. The
// number of keys is a multiple of 16, and `data` has as many words, at any alignment.
std::uint64_t sum_products(const std::byte* data, std::span<const std::uint32_t> keys);

namespace scalar {

std::uint64_t sum_products(const std::byte* data, std::span<const std::uint32_t> keys);

}  // namespace scalar
}  // namespace reloom
