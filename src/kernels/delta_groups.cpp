#include "kernels/delta_groups.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "base/error.h"

namespace reloom {
namespace {

using std::int64_t;
using std::uint64_t;
using Numbers = std::array<uint64_t, DeltaGroup::kFull>;

static_assert(std::endian::native == std::endian::little);

constexpr int kCountBits = 10;
constexpr int kOrderBits = 6;
constexpr int kMostAtOnce = 56;  // The bits that a word holds, from any bit of its first byte.
constexpr size_t kSampleStride = 7;

template <typename Action>
void with_element(size_t width, const Action& action) {
  if (width == 1) return action(std::uint8_t{});
  if (width == 2) return action(std::uint16_t{});
  if (width == 4) return action(std::uint32_t{});
  action(uint64_t{});
}

template <typename Element>
Element element_at(const std::byte* at) {
  Element value = 0;
  std::memcpy(&value, at, sizeof value);
  return value;
}

constexpr uint64_t low_bits(uint64_t value, int count) {
  return value & ((uint64_t{1} << count) - 1);
}

// -1, 1, -2, 2 and so on become 0, 1, 2, 3.
uint64_t fold(int64_t step) {
  return (static_cast<uint64_t>(step) << 1 ^ static_cast<uint64_t>(step >> 63)) - 1;
}

int64_t unfold(uint64_t number) {
  ++number;
  return static_cast<int64_t>(number >> 1 ^ -(number & 1));
}

// The bits that say which of an element's nibbles is the lowest to change.
int nibble_bits(size_t width) { return std::countr_zero(width) + 1; }

struct Bits {
  uint64_t bits = 0;
  int count = 0;
};

// The ends of the codes of small numbers. Without LZCNT, a table is much quicker than counting.
constexpr size_t kTabled = 256;
constexpr auto kTails = [] {
  std::array<Bits, kTabled> tails{};
  for (uint64_t high = 0; high < kTabled; ++high) {
    const int zeros = static_cast<int>(std::bit_width(high + 1)) - 1;
    tails[high] = {(low_bits(high + 1, zeros) * 2 + 1) << zeros, 2 * zeros + 1};
  }
  return tails;
}();
constexpr int kLongestTail = kTails.back().count;

class BitWriter {
 public:
  explicit BitWriter(std::byte* out) : next_(out) {}

  // At most kMostAtOnce.
  void put(uint64_t bits, int count) {
    held_ |= bits << used_;
    used_ += count;
    std::memcpy(next_, &held_, sizeof held_);
    next_ += used_ >> 3;
    held_ >>= used_ & ~7;
    used_ &= 7;
  }

  void put_code(uint64_t number, int order) {
    const uint64_t high = (number >> order) + 1;
    const int zeros = static_cast<int>(std::bit_width(high)) - 1;
    put_long(low_bits(number, order), order);
    put_long(uint64_t{1} << zeros, zeros + 1);
    put_long(low_bits(high, zeros), zeros);
  }

  [[nodiscard]] std::byte* end() const { return next_ + (used_ > 0 ? 1 : 0); }

 private:
  void put_long(uint64_t bits, int count) {
    if (count <= kMostAtOnce) return put(bits, count);
    put(low_bits(bits, 32), 32);
    put(bits >> 32, count - 32);
  }

  std::byte* next_;
  uint64_t held_ = 0;
  int used_ = 0;
};

// Past the end it reads zeros, so that one check serves a whole group.
class BitReader {
 public:
  explicit BitReader(std::span<const std::byte> in) : in_(in) {}

  // At least kMostAtOnce.
  [[nodiscard]] uint64_t peek() const {
    const size_t first = at_ >> 3;
    if (first + 8 <= in_.size()) return element_at<uint64_t>(&in_[first]) >> (at_ & 7);
    uint64_t word = 0;
    if (first < in_.size()) std::memcpy(&word, &in_[first], in_.size() - first);
    return word >> (at_ & 7);
  }

  void skip(int count) { at_ += count; }

  uint64_t take(int count) {
    if (count > kMostAtOnce) {
      const uint64_t low = take(32);
      return low | take(count - 32) << 32;
    }
    const uint64_t bits = low_bits(peek(), count);
    skip(count);
    return bits;
  }

  uint64_t take_code(int order) {
    const uint64_t low = take(order);
    int zeros = std::min(std::countr_zero(peek()), 32);
    skip(zeros);
    const int more = std::min(std::countr_zero(peek()), 32);
    skip(more + 1);
    zeros += more;
    if (zeros == 64) refuse("a number in them has over 64 bits");
    const uint64_t high = (take(zeros) | uint64_t{1} << zeros) - 1;
    if (std::countl_zero(high) < order) refuse("a number in them has over 64 bits");
    return high << order | low;
  }

  size_t finish() {
    if (take(static_cast<int>(-at_ & 7)) != 0 || is_past_end()) refuse("a group has stray bits");
    return at_ >> 3;
  }

  [[noreturn]] void refuse(const char* why) const {
    if (is_past_end()) fail("the changes are cut short");
    fail("the changes are damaged: {}", why);
  }

 private:
  [[nodiscard]] bool is_past_end() const { return at_ > 8 * in_.size(); }

  std::span<const std::byte> in_;
  size_t at_ = 0;
};

// The code at the start of `word`: its number and its length. Neither is right if that is too long.
inline Bits short_code(uint64_t word, int order) {
  const uint64_t tail = word >> order;
  const int zeros = std::countr_zero(tail | uint64_t{1} << 32);
  const uint64_t high = low_bits(tail >> (zeros + 1), zeros) + (uint64_t{1} << zeros) - 1;
  return {high << order | low_bits(word, order), order + 2 * zeros + 1};
}

// One more costs a bit for each number that fits, and saves one for most of those that do not. So
// the best is near the least that two in five fit in.
int choose_order(const Numbers& numbers, size_t count) {
  std::array<std::uint8_t, 65> widths{};
  int samples = 0;
  for (size_t i = 0; i < count; i += kSampleStride, ++samples) ++widths[std::bit_width(numbers[i])];
  int order = 0;
  for (int fit = widths[0]; 5 * fit < 2 * samples && order < 63;) fit += widths[++order];
  return order;
}

// As with packed 4-bit codes, or bf16 values that are held in f32.
bool skips_nibbles(const DeltaGroup& group, size_t width) {
  size_t skipping = 0;
  for (size_t i = 0; i < group.count; i += kSampleStride) {
    skipping += (group.steps[i] & 15) == 0 ? kSampleStride : 0;
  }
  return width < 8 && 4 * skipping > group.count;
}

}  // namespace

void add_changes(const std::byte* before, const std::byte* after, size_t width,
                 std::span<const std::uint16_t> offsets, int64_t next, DeltaGroup& group) {
  with_element(width, [=, &group]<typename Element>(Element /*tag*/) {
    int64_t from = next;
    for (size_t i = group.count; const int64_t at : offsets) {
      group.gaps[i] = static_cast<uint64_t>(at - from) / sizeof(Element);
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): a step of one byte has a sign.
      group.steps[i++] = static_cast<std::make_signed_t<Element>>(element_at<Element>(after + at) -
                                                                  element_at<Element>(before + at));
      from = at + static_cast<int64_t>(sizeof(Element));
    }
  });
  group.count += offsets.size();
}

void copy_changes(const std::byte* from, std::byte* to, size_t width,
                  std::span<const std::uint16_t> offsets) {
  with_element(width, [=](auto element) {
    for (const size_t at : offsets) std::memcpy(to + at, from + at, sizeof element);
  });
}

size_t write_group(const DeltaGroup& group, size_t width, std::byte* out) {
  const size_t count = group.count;
  const bool nibbles = skips_nibbles(group, width);
  Numbers steps;
  if (nibbles) {
    const int place_bits = nibble_bits(width);
    for (size_t i = 0; i < count; ++i) {
      const int place = std::countr_zero(static_cast<uint64_t>(group.steps[i])) / 4;
      steps[i] = fold(group.steps[i] >> 4 * place) << place_bits | place;
    }
  } else {
    for (size_t i = 0; i < count; ++i) steps[i] = fold(group.steps[i]);
  }
  const int gap_order = choose_order(group.gaps, count);
  const int step_order = choose_order(steps, count);
  BitWriter writer(out);
  writer.put(count, kCountBits);
  writer.put(gap_order, kOrderBits);
  writer.put(step_order, kOrderBits);
  writer.put(nibbles ? 1 : 0, 2);
  for (const auto& [numbers, order] :
       {std::pair{group.gaps.data(), gap_order}, {steps.data(), step_order}}) {
    const uint64_t tabled = order + kLongestTail <= kMostAtOnce ? kTabled : 0;
    for (size_t i = 0; i < count; ++i) {
      const uint64_t high = numbers[i] >> order;
      if (high < tabled) [[likely]] {
        const Bits tail = kTails[high];
        writer.put(low_bits(numbers[i], order) | tail.bits << order, order + tail.count);
      } else {
        writer.put_code(numbers[i], order);
      }
    }
  }
  return static_cast<size_t>(writer.end() - out);
}

size_t read_group(std::span<const std::byte> in, size_t width, DeltaGroup& group) {
  BitReader reader(in);
  const size_t count = reader.take(kCountBits);
  const auto gap_order = static_cast<int>(reader.take(kOrderBits));
  const auto step_order = static_cast<int>(reader.take(kOrderBits));
  const uint64_t nibbles = reader.take(2);
  if (count > DeltaGroup::kFull || nibbles > (width < 8 ? 1 : 0)) {
    reader.refuse("a group has an unknown head");
  }
  Numbers steps;
  for (const auto& [numbers, order] :
       {std::pair{group.gaps.data(), gap_order}, {steps.data(), step_order}}) {
    for (size_t i = 0; i < count; ++i) {
      const Bits code = short_code(reader.peek(), order);
      if (code.count <= kMostAtOnce) [[likely]] {
        numbers[i] = code.bits;
        reader.skip(code.count);
      } else {
        numbers[i] = reader.take_code(order);
      }
    }
  }
  const int place_bits = nibbles == 1 ? nibble_bits(width) : 0;
  const uint64_t steps_there_are = ~uint64_t{0} >> (64 - 8 * width);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t number = steps[i] >> place_bits;
    const uint64_t shift = 4 * low_bits(steps[i], place_bits);
    if (number >= steps_there_are >> shift) reader.refuse("a step is larger than an element");
    group.steps[i] = unfold(number) << shift;
  }
  group.count = count;
  return reader.finish();
}

std::span<std::byte> take_steps(const DeltaGroup& group, size_t width, bool back,
                                std::span<std::byte> data) {
  const size_t count = group.count;
  size_t left = data.size() / width;
  for (size_t i = 0; i < count; ++i) {
    if (group.gaps[i] >= left) fail("the changes are damaged: one lies past the last element");
    left -= group.gaps[i] + 1;
  }
  with_element(width, [=, &group]<typename Element>(Element /*tag*/) {
    const uint64_t sign = back ? ~uint64_t{0} : 1;
    std::byte* at = data.data();
    for (size_t i = 0; i < count; ++i, at += sizeof(Element)) {
      at += group.gaps[i] * sizeof(Element);
      const auto value = static_cast<Element>(element_at<Element>(at) + sign * group.steps[i]);
      std::memcpy(at, &value, sizeof value);
    }
  });
  return data.last(left * width);
}

}  // namespace reloom
