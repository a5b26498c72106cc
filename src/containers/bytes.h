#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "base/crc32.h"
#include "base/error.h"

namespace reloom {

static_assert(std::endian::native == std::endian::little, "payloads are used as they are stored");

// Of at most eight bytes.
inline std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  for (size_t i = bytes.size(); i-- > 0;) value = value << 8 | static_cast<unsigned char>(bytes[i]);
  return value;
}

// Appends the low `width` bytes of `value`.
inline void append_little_endian(std::string& out, std::uint64_t value, size_t width) {
  out.append(reinterpret_cast<const char*>(&value), width);
}

inline std::uint32_t crc32_of(std::string_view bytes) {
  return crc32(std::as_bytes(std::span(bytes)));
}

// Takes fields off the front of some bytes, and never runs past their end.
class ByteReader {
 public:
  // `what` names the bytes in messages.
  ByteReader(std::string_view bytes, std::string_view what) : rest_(bytes), what_(what) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) fail("{} is truncated or damaged: it ends too early", what_);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  std::uint64_t number(size_t width) { return little_endian(take(width)); }

 private:
  std::string_view rest_;
  std::string_view what_;
};

bool is_utf8(std::string_view text);

}  // namespace reloom
