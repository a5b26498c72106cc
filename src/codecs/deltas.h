#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

// The changes between two buffers of one size, exact for every bit pattern. `width` is the size of
// an element: 1, 2, 4 or 8 bytes. Nothing need be aligned.
//
// A delta holds steps from the old elements, so it is right for that buffer alone, and once. It has
// neither checksum nor version: those are for whatever carries it. With no changes it is one byte,
// 0. Otherwise it is 4 * elements + log2(width) in LEB128, and then the groups of
// kernels/delta_groups.h, of which all but the last are full. Patches store it, so it cannot
// change.
namespace reloom {

struct FoundDelta {
  std::int64_t size = 0;     // In bytes, at the start of `out`. One, if nothing changed.
  std::int64_t changed = 0;  // Elements.
};

// Gives up as soon as the delta is known not to fit in `out`, or not to be smaller than `after`.
std::optional<FoundDelta> find_delta(std::span<const std::byte> before,
                                     std::span<const std::byte> after, std::int64_t width,
                                     std::span<std::byte> out);

// The same, and `snapshot` ends equal to `after`, also if it gives up.
std::optional<FoundDelta> advance_snapshot(std::span<std::byte> snapshot,
                                           std::span<const std::byte> after, std::int64_t width,
                                           std::span<std::byte> out);

// Returns how many elements changed. A delta that is malformed, cut short or made for another size
// or width is an error, and leaves `data` as it was.
std::int64_t apply_delta(std::span<const std::byte> delta, std::int64_t width,
                         std::span<std::byte> data);

}  // namespace reloom
