#pragma once

#include <cstddef>
#include <cstdint>

// The decoders of GPTQ, AWQ and bitsandbytes. They write f32, and bytes may have any alignment.
namespace reloom {

// Part of a row, whose values are (code - zero) * scale.
struct GroupedRow {
  static constexpr int kStream = -1;

  const std::byte* codes = nullptr;
  int bits = 4;  // 2, 3, 4 or 8.
  // Where its code lies in the 32-bit word that each value has. Or the codes follow one another,
  // from the lowest bit of the first byte.
  int shift = kStream;
  std::int64_t count = 0;

  const float* scales = nullptr;
  const float* zeros = nullptr;
  std::int64_t groups = 0;
  const std::byte* indices = nullptr;  // Each value's group, as i32.
  // Without those, value i is in group (lead + i) / width, which must be one of the groups.
  std::int64_t width = 1;
  std::int64_t lead = 0;
};
// False if an index names no group.
[[nodiscard]] bool decode_grouped(const GroupedRow& row, std::byte* out);

// Value i is table[nibble first + i] * scales[(lead + i) / width], with each byte's high nibble
// first.
struct NibbleRun {
  const std::byte* codes = nullptr;
  std::int64_t first = 0;
  std::int64_t count = 0;
  const float* table = nullptr;  // Of 16.
  const float* scales = nullptr;
  std::int64_t width = 1;
  std::int64_t lead = 0;
};
void decode_nibbles(const NibbleRun& run, std::byte* out);

namespace scalar {

// Of the values from `begin` to `end`, into their places in `out`.
[[nodiscard]] bool decode_grouped(const GroupedRow& row, std::int64_t begin, std::int64_t end,
                                  std::byte* out);
void decode_nibbles(const NibbleRun& run, std::int64_t begin, std::int64_t end, std::byte* out);

// The field of up to 8 bits that starts at this bit.
inline std::uint32_t field_at(const std::byte* bytes, std::int64_t bit, int bits) {
  auto both = std::to_integer<std::uint32_t>(bytes[bit / 8]);
  if (bit % 8 + bits > 8) both |= std::to_integer<std::uint32_t>(bytes[bit / 8 + 1]) << 8U;
  return both >> (bit % 8) & ((1U << bits) - 1);
}

}  // namespace scalar
}  // namespace reloom
