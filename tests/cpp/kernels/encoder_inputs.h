#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/quantize.h"

namespace reloom {

using Bytes = std::vector<std::byte>;

// One byte into `storage`, since lines may have any alignment.
inline SourceLines lines_of(const std::vector<float>& values, Encoding encoding, int64_t length,
                            Bytes& storage) {
  const int64_t size = encoding == Encoding::kF32 ? 4 : 2;
  storage.resize(values.size() * size + 1);
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&storage[1 + i * size], reinterpret_cast<const std::byte*>(&values[i]) + 4 - size,
                size);
  }
  return {encoding, {{&storage[1]}, length * size}, {}, std::ssize(values) / length, length};
}

inline std::vector<float> every_encodable_bf16() {
  std::vector<float> values;
  for (std::int32_t bits = 0; bits < scalar::kUnencodable; bits += 1 << 16) {
    values.insert(values.end(), {std::bit_cast<float>(bits), -std::bit_cast<float>(bits)});
  }
  return values;
}

// Each value near others up to `reach` places away, and with any low bits that f32 has.
inline std::vector<float> mingled(size_t reach) {
  std::mt19937 random(reach);
  std::vector<float> values = every_encodable_bf16();
  for (size_t i = 0; i + reach < values.size(); ++i) {
    std::swap(values[i], values[i + random() % reach]);
    if (i % 3 == 0)
      values[i] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(values[i]) |
                                       static_cast<std::uint32_t>(random() % 3));
  }
  return values;
}

}  // namespace reloom
