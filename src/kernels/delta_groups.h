#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

// A delta's changes, a few hundred at a time. A group's bits, lowest first, are:
//
//   10  its count
//   6   the order of the gaps' codes
//   6   the order of the steps' codes
//   2   1 if steps skip nibbles, which those of 8-byte elements never do, or else 0
//   the code of each gap, then that of each step, then zeros up to a whole byte
//
// The code of n in order k is Exp-Golomb: n's low k bits, then, for h = (n >> k) + 1, as many zeros
// as h has bits under its top one, a one, and those bits. The steps -1, 1, -2, 2 and so on are the
// numbers 0, 1, 2, 3. One that skips nibbles loses its low nibbles of zeros first, and their count
// is put below its number, in 1, 2 or 3 bits for elements of 1, 2 or 4 bytes.
namespace reloom {

struct DeltaGroup {
  static constexpr size_t kFull = 512;
  static constexpr size_t kHeadBytes = 3;
  // No code takes over 128 bits, and writing may touch 8 bytes past the last.
  static constexpr size_t kMostBytes = kHeadBytes + 32 * kFull + 8;

  size_t count = 0;
  std::array<std::uint64_t, kFull> gaps;  // The unchanged elements before each change.
  std::array<std::int64_t, kFull> steps;  // New less old, wrapped to the width. Never 0.
};

// Adds the elements at these offsets, for which the group must have room. `next` is the offset just
// past the change before them, and is below zero if that was in an earlier stretch.
void add_changes(const std::byte* before, const std::byte* after, size_t width,
                 std::span<const std::uint16_t> offsets, std::int64_t next, DeltaGroup& group);

void copy_changes(const std::byte* from, std::byte* to, size_t width,
                  std::span<const std::uint16_t> offsets);

// Both return how many bytes the group takes. `out` has room for kMostBytes.
size_t write_group(const DeltaGroup& group, size_t width, std::byte* out);
size_t read_group(std::span<const std::byte> in, size_t width, DeltaGroup& group);

// Takes the steps, or takes them back, and returns what follows the last. If one lies outside
// `data`, it throws before any is taken.
std::span<std::byte> take_steps(const DeltaGroup& group, size_t width, bool back,
                                std::span<std::byte> data);

}  // namespace reloom
