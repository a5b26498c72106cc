#include "codecs/deltas.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <vector>

#include "base/error.h"

namespace reloom {
namespace {

using std::int64_t;
using std::uint64_t;
using Bytes = std::vector<std::byte>;
using Random = std::mt19937_64;
using Step = std::function<uint64_t(Random&)>;

Bytes bytes_from(std::initializer_list<int> values) {
  Bytes bytes;
  for (const int value : values) bytes.push_back(static_cast<std::byte>(value));
  return bytes;
}

void add_to(Bytes& data, size_t index, size_t width, uint64_t step) {
  uint64_t value = 0;
  std::memcpy(&value, &data[index * width], width);
  value += step;
  std::memcpy(&data[index * width], &value, width);
}

struct Pair {
  Pair(size_t elements, size_t element_width, double share, const Step& step, uint64_t seed = 0)
      : width(static_cast<int64_t>(element_width)), before(elements * element_width) {
    Random random(seed);
    for (size_t at = 0; at < before.size(); at += 8) {
      const uint64_t word = random();
      std::memcpy(&before[at], &word, std::min<size_t>(8, before.size() - at));
    }
    after = before;
    std::geometric_distribution<size_t> gap(share);
    for (size_t at = gap(random); at < elements; at += 1 + gap(random)) {
      add_to(after, at, width, step(random));
      changed += std::memcmp(&before[at * width], &after[at * width], width) != 0 ? 1 : 0;
    }
  }

  // Empty if it gives up.
  [[nodiscard]] Bytes delta() const {
    Bytes out(after.size());
    const auto found = find_delta(before, after, width, out);
    if (!found) return {};
    EXPECT_EQ(found->changed, changed);
    return {out.begin(), out.begin() + found->size};
  }

  [[nodiscard]] double bytes_a_change() const {
    const Bytes found = delta();
    Bytes data = before;
    EXPECT_EQ(apply_delta(found, width, data), changed);
    EXPECT_TRUE(data == after);
    return static_cast<double>(found.size()) / static_cast<double>(changed);
  }

  int64_t width;
  Bytes before;
  Bytes after;
  int64_t changed = 0;
};

uint64_t either_way(Random& random, uint64_t step) { return random() % 2 == 0 ? step : -step; }
uint64_t one_step(Random& random) { return either_way(random, 1); }
// Above n one time in n, as when an update of one size meets weights of all sizes.
uint64_t long_tailed(Random& random) { return either_way(random, 4096 / (1 + random() % 4096)); }
uint64_t any_step(Random& random) {
  const uint64_t bits = random();
  const uint64_t shifted = bits >> random() % 64;
  return either_way(random, shifted << random() % 64);
}
Step in_nibble(int nibbles) {
  return [=](Random& random) { return either_way(random, uint64_t{1} << random() % nibbles * 4); };
}

std::string refusal(const Bytes& delta, int64_t width, Bytes data) {
  const Bytes before = data;
  try {
    apply_delta(delta, width, data);
  } catch (const Error& error) {
    EXPECT_TRUE(data == before);
    return error.what();
  }
  return "";
}

// Worked out from the format's description. Patches on disk hold these bits.
TEST(Deltas, HaveTheStatedBits) {
  Bytes before(80);
  Bytes after = before;
  add_to(after, 5, 2, 1);
  add_to(after, 30, 2, -3);
  // 161; then 2 changes, in orders 3 and 1. The gaps 5 and 24 are 101 1 and 000 001 00, and the
  // steps' numbers 1 and 4 are 1 1 and 0 01 1.
  const Bytes plain = bytes_from({0xA1, 0x01, 0x02, 0x0C, 0x01, 0x0D, 0x32, 0x03});
  Bytes out(plain.size());
  ASSERT_TRUE(find_delta(before, after, 2, out));
  EXPECT_EQ(out, plain);
  EXPECT_EQ(apply_delta(plain, 2, before), 2);
  EXPECT_EQ(before, after);

  // 161; then 1 change, in orders 0 and 3, that skips nibbles. The gap 0 is 1, and the step 0x100
  // is the number 1 above two nibbles: 011 1.
  const Bytes skipping = bytes_from({0xA1, 0x01, 0x01, 0x00, 0x43, 0x1D});
  add_to(after, 0, 2, 0x100);
  out.resize(skipping.size());
  ASSERT_TRUE(find_delta(before, after, 2, out));
  EXPECT_EQ(out, skipping);
  EXPECT_EQ(apply_delta(skipping, 2, before), 1);
  EXPECT_EQ(before, after);
}

TEST(Deltas, AreSmall) {
  constexpr size_t kElements = 1 << 19;
  EXPECT_LT(Pair(kElements, 2, 0.002, one_step).bytes_a_change(), 1.65);
  EXPECT_LT(Pair(kElements / 32, 2, 0.002, one_step).bytes_a_change(), 2);
  EXPECT_LT(Pair(kElements, 2, 0.01, long_tailed).bytes_a_change(), 1.6);
  EXPECT_LT(Pair(kElements, 2, 0.03, long_tailed).bytes_a_change(), 1.4);
  EXPECT_LT(Pair(kElements, 1, 0.01, one_step).bytes_a_change(), 1.35);
  EXPECT_LT(Pair(kElements, 1, 0.02, in_nibble(2)).bytes_a_change(), 1.4);
  EXPECT_LT(Pair(kElements / 4, 4, 0.08, in_nibble(8)).bytes_a_change(), 1.4);
  const auto bf16_in_f32 = [](Random& random) { return one_step(random) << 16; };
  EXPECT_LT(Pair(kElements, 4, 0.002, bf16_in_f32).bytes_a_change(), 2.1);
}

TEST(Deltas, HoldEveryStepOfOneAndTwoBytes) {
  for (const size_t width : {1, 2}) {
    for (const uint64_t stride : {1, 16}) {
      const size_t steps = (size_t{1} << 8 * width) / stride;
      Bytes before(4 * steps * width + 64, std::byte{0x80});
      Bytes after = before;
      for (size_t step = 0; step < steps; ++step) add_to(after, 4 * step, width, step * stride);
      Bytes out(after.size());
      const FoundDelta found = find_delta(before, after, width, out).value_or(FoundDelta{});
      out.resize(found.size);
      EXPECT_EQ(apply_delta(out, width, before), steps - 1);
      EXPECT_TRUE(before == after);
    }
  }
}

TEST(Deltas, AreExactAndAdvanceTheSnapshotWhateverHappens) {
  const std::vector<Step> steps = {one_step,
                                   long_tailed,
                                   any_step,
                                   in_nibble(16),
                                   [](Random& random) { return random(); },
                                   [](Random& random) { return ~uint64_t{0} << random() % 64; },
                                   [](Random& random) { return (1ULL << 63) - random() % 2; }};
  int gave_up = 0;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const size_t elements = random() % (seed % 3 == 0 ? 40 : 9000);
    const double share = 0.999 / std::pow(4, random() % 6);
    const Pair pair(elements, size_t{1} << seed % 4, share, steps[seed % steps.size()], seed);
    const Bytes delta = pair.delta();
    Bytes snapshot = pair.before;
    Bytes out(delta.empty() ? 2 * pair.after.size() : delta.size());
    ASSERT_EQ(advance_snapshot(snapshot, pair.after, pair.width, out).has_value(), !delta.empty());
    ASSERT_TRUE(snapshot == pair.after);
    if (delta.empty()) {
      ++gave_up;
      continue;
    }
    ASSERT_LT(delta.size(), pair.after.size());
    ASSERT_EQ(out, delta);
    Bytes data = pair.before;
    ASSERT_EQ(apply_delta(delta, pair.width, data), pair.changed);
    ASSERT_TRUE(data == pair.after);
    snapshot = pair.before;
    Bytes less(seed % 2 == 0 ? delta.size() - 1 : random() % delta.size());
    ASSERT_FALSE(advance_snapshot(snapshot, pair.after, pair.width, less));
    ASSERT_TRUE(snapshot == pair.after);
  }
  EXPECT_GT(gave_up, 5);
  EXPECT_LT(gave_up, 100);
}

TEST(Deltas, EndWellOnAFullGroup) {
  for (const size_t changes : {511, 512, 513, 1024}) {
    Bytes before(2 * changes);
    const Bytes after(before.size(), std::byte{1});
    Bytes out(before.size());
    out.resize(find_delta(before, after, 2, out).value_or(FoundDelta{}).size);
    EXPECT_EQ(apply_delta(out, 2, before), changes);
    EXPECT_EQ(before, after);
  }
}

TEST(Deltas, RefuseEveryCutAndLeaveTheDataAlone) {
  const Pair pair(4000, 2, 0.3, long_tailed);
  Bytes delta = pair.delta();
  ASSERT_GT(pair.changed, 1024);
  for (auto end = delta.begin(); end != delta.end(); ++end) {
    ASSERT_EQ(refusal({delta.begin(), end}, 2, pair.before), "the changes are cut short");
  }
  EXPECT_THAT(refusal(delta, 4, pair.before), testing::HasSubstr("not for 2000 elements of 4"));
  EXPECT_THAT(refusal(delta, 2, Bytes(8002)), testing::HasSubstr("not for 4001 elements of 2"));
  delta.emplace_back();
  EXPECT_THAT(refusal(delta, 2, pair.before), testing::HasSubstr("bytes follow"));
}

TEST(Deltas, NameWhatIsMalformed) {
  const auto says = [](std::initializer_list<int> delta, const char* words) {
    EXPECT_THAT(refusal(bytes_from(delta), 1, Bytes(4)), testing::HasSubstr(words));
  };
  EXPECT_EQ(refusal(bytes_from({16, 1, 0x08, 0, 0x0F}), 1, Bytes(4)), "");
  says({16, 1, 0x0C, 0, 0x1C}, "past the last element");
  says({16, 1, 0x08, 0, 0x1F}, "stray bits");
  says({16, 1, 0x02, 0, 0x03}, "unknown head");
  says({16, 1, 0x00, 0x80, 0x03}, "unknown head");
  says({16, 1, 0, 8, 0xFF, 0x03}, "larger than an element");
  says({16, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}, "over 64 bits");
}

TEST(Deltas, SurviveDamageAnywhere) {
  int refused = 0;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const Pair pair(3000, size_t{1} << seed % 4, 0.2, seed < 4 ? any_step : in_nibble(4), seed);
    const Bytes delta = pair.delta();
    Random random(seed);
    for (int trial = 0; trial < 150; ++trial) {
      Bytes damaged = delta;
      const size_t at = random() % delta.size();
      damaged[at] = static_cast<std::byte>(random());
      refused += refusal(damaged, pair.width, pair.before).empty() ? 0 : 1;
    }
  }
  EXPECT_GT(refused, 300);
}

TEST(Deltas, RefuseOtherWidthsAndUnequalSizes) {
  Bytes data(12);
  EXPECT_THROW(find_delta(data, data, 3, data), Error);
  EXPECT_THROW(find_delta(data, data, 0, data), Error);
  EXPECT_THROW(find_delta(data, data, 8, data), Error);
  EXPECT_THROW(advance_snapshot(data, Bytes(16), 4, {}), Error);
  EXPECT_THROW(apply_delta(bytes_from({0}), 8, data), Error);
}

}  // namespace
}  // namespace reloom
