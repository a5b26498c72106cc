#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// As docs/patches.md defines them. Patches store them, so they cannot change.
namespace reloom {

// The hash of docs/fingerprint.md, of any 64 bits.
std::uint64_t hash_at(std::uint64_t index, std::uint64_t bits);

std::uint64_t digest_page(std::span<const std::byte> page);

}  // namespace reloom
