#include "codecs/deltas.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>

#include "base/error.h"
#include "kernels/deltas.h"

namespace reloom {
namespace {

using std::uint64_t;

constexpr size_t kGroup = 512;

uint64_t low_bits(uint64_t value, int count) {
  return count >= 64 ? value : value & ((uint64_t{1} << count) - 1);
}

class BitWriter {
 public:
  explicit BitWriter(std::span<std::byte> out) : out_(out) {}
  void put(uint64_t value, int count) {
    for (; count > 0; count -= 32, value >>= 32) {
      held_ |= low_bits(value, std::min(count, 32)) << count_;
      for (count_ += std::min(count, 32); count_ >= 8; count_ -= 8, held_ >>= 8, ++size_) {
        if (size_ < out_.size()) out_[size_] = static_cast<std::byte>(held_);
      }
    }
  }
  void put_code(uint64_t value, int order) {
    const int extra = static_cast<int>(std::bit_width(value >> order));
    put(0, extra);
    put(1, 1);
    put(value, order + std::max(extra - 1, 0));
  }
  void align() { put(0, -count_ & 7); }
  size_t size() const { return size_; }

 private:
  std::span<std::byte> out_;
  size_t size_ = 0;
  uint64_t held_ = 0;
  int count_ = 0;
};

class BitReader {
 public:
  explicit BitReader(std::span<const std::byte> in) : in_(in) {}
  uint64_t take(int count) {
    if (at_ + count > 8 * in_.size()) fail("the changes are cut short");
    uint64_t value = 0;
    for (int i = 0; i < count; ++i, ++at_) {
      value |= (static_cast<uint64_t>(in_[at_ / 8]) >> at_ % 8 & 1) << i;
    }
    return value;
  }
  uint64_t take_code(int order) {
    int extra = 0;
    while (take(1) == 0) {
      if (++extra + order > 64) fail("the changes hold a number that is too long");
    }
    if (extra == 0) return take(order);
    return take(order + extra - 1) | uint64_t{1} << (order + extra - 1);
  }
  void align() { at_ = (at_ + 7) / 8 * 8; }
  bool ended() const { return at_ == 8 * in_.size(); }

 private:
  std::span<const std::byte> in_;
  size_t at_ = 0;
};

int best_order(std::span<const uint64_t> values) {
  size_t sum = 0;
  for (const uint64_t value : values) sum += std::bit_width(value);
  return values.empty() ? 0 : std::min(63, static_cast<int>(sum / values.size()));
}

void check_elements(size_t size, std::int64_t width) {
  if (width != 1 && width != 2 && width != 4 && width != 8) {
    fail("elements have 1, 2, 4 or 8 bytes, not {}", width);
  }
  if (size % width != 0) fail("{} bytes are no whole number of {}-byte elements", size, width);
}

uint64_t element_at(const std::byte* data, size_t width) {
  uint64_t value = 0;
  std::memcpy(&value, data, width);
  return value;
}

void step_through(std::span<const std::byte> delta, size_t width, std::span<std::byte> data,
                  bool write, std::int64_t& changed) {
  BitReader reader(delta);
  if (reader.take(8) != width || reader.take_code(16) != data.size() / width) {
    fail("the changes are not for {} elements of {} bytes", data.size() / width, width);
  }
  size_t next = 0;
  for (size_t count = kGroup; count == kGroup;) {
    count = reader.take(10);
    const int gap_order = static_cast<int>(reader.take(6));
    const int step_order = static_cast<int>(reader.take(6));
    for (size_t i = 0; i < count; ++i, ++changed) {
      const uint64_t gap = reader.take_code(gap_order);
      const uint64_t folded = reader.take_code(step_order) + 1;
      if (gap >= data.size() / width - next) fail("a change lies past the end");
      std::byte* element = &data[(next + gap) * width];
      const uint64_t value = element_at(element, width) + (folded >> 1 ^ -(folded & 1));
      if (write) std::memcpy(element, &value, width);
      next += gap + 1;
    }
  }
  reader.align();
  if (!reader.ended()) fail("bytes follow the last change");
}

}  // namespace

std::optional<FoundDelta> find_delta(std::span<const std::byte> before,
                                     std::span<const std::byte> after, std::int64_t width,
                                     std::span<std::byte> out) {
  check_elements(after.size(), width);
  if (before.size() != after.size()) {
    fail("{} bytes cannot be compared with {}", before.size(), after.size());
  }
  if (after.size() <= 1 || out.empty()) return std::nullopt;
  const size_t most = std::min(out.size(), after.size() - 1);
  BitWriter writer(out.first(most));
  writer.put(width, 8);
  writer.put_code(after.size() / width, 16);
  std::array<uint64_t, kGroup> gaps{};
  std::array<uint64_t, kGroup> steps{};
  std::array<std::uint16_t, kMostCompared + kSpareOffsets> offsets{};
  size_t count = 0;
  size_t next = 0;
  std::int64_t changed = 0;
  const auto flush = [&] {
    const int gap_order = best_order({gaps.data(), count});
    const int step_order = best_order({steps.data(), count});
    writer.put(count | gap_order << 10 | step_order << 16, 22);
    for (size_t i = 0; i < count; ++i, ++changed) {
      writer.put_code(gaps[i], gap_order);
      writer.put_code(steps[i], step_order);
    }
    count = 0;
  };
  const auto unused = static_cast<int>(64 - 8 * width);
  for (size_t start = 0; start < after.size(); start += kMostCompared) {
    const size_t found =
        find_differences(&before[start], &after[start],
                         std::min(kMostCompared, after.size() - start), width, offsets.data());
    for (size_t i = 0; i < found; ++i) {
      const size_t at = start + offsets[i];
      const uint64_t difference = element_at(&after[at], width) - element_at(&before[at], width);
      const auto step = static_cast<std::int64_t>(difference << unused) >> unused;
      gaps[count] = at / width - next;
      steps[count] = (static_cast<uint64_t>(step) << 1 ^ static_cast<uint64_t>(step >> 63)) - 1;
      next = at / width + 1;
      if (++count == kGroup) flush();
    }
    if (changed > 0 && writer.size() > most) return std::nullopt;
  }
  flush();
  writer.align();
  if (changed == 0) {
    out[0] = std::byte{0};
    return FoundDelta{.size = 1};
  }
  if (writer.size() > most) return std::nullopt;
  return FoundDelta{static_cast<std::int64_t>(writer.size()), changed};
}

std::optional<FoundDelta> advance_snapshot(std::span<std::byte> snapshot,
                                           std::span<const std::byte> after, std::int64_t width,
                                           std::span<std::byte> out) {
  const auto found = find_delta(snapshot, after, width, out);
  std::ranges::copy(after, snapshot.begin());
  return found;
}

std::int64_t apply_delta(std::span<const std::byte> delta, std::int64_t width,
                         std::span<std::byte> data) {
  check_elements(data.size(), width);
  if (delta.size() == 1 && delta[0] == std::byte{0}) return 0;
  std::int64_t changed = 0;
  step_through(delta, width, data, false, changed);
  changed = 0;
  step_through(delta, width, data, true, changed);
  return changed;
}

}  // namespace reloom
