#include "codecs/deltas.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "kernels/delta_groups.h"
#include "kernels/deltas.h"

namespace reloom {
namespace {

constexpr std::byte kNoChanges{0};

size_t checked_width(size_t size, std::int64_t width) {
  if (width != 1 && width != 2 && width != 4 && width != 8) {
    fail("elements have 1, 2, 4 or 8 bytes, not {}", width);
  }
  if (size % width != 0) fail("{} bytes are no whole number of {}-byte elements", size, width);
  return static_cast<size_t>(width);
}

std::vector<std::byte> delta_head(size_t size, size_t width) {
  std::vector<std::byte> head;
  std::uint64_t rest = size / width * 4 + std::countr_zero(width);
  for (; rest >= 0x80; rest >>= 7) head.push_back(static_cast<std::byte>(rest | 0x80));
  head.push_back(static_cast<std::byte>(rest));
  return head;
}

class DeltaWriter {
 public:
  DeltaWriter(size_t size, size_t width, std::span<std::byte> out)
      : width_(width), out_(out), head_(delta_head(size, width)), size_(head_.size()) {}

  // The changes of the stretch that begins `start` bytes in. False once they do not fit.
  bool add(const std::byte* before, const std::byte* after, size_t start,
           std::span<const std::uint16_t> offsets) {
    while (!offsets.empty()) {
      const auto some = offsets.first(std::min(offsets.size(), DeltaGroup::kFull - group_.count));
      add_changes(before + start, after + start, width_, some,
                  static_cast<std::int64_t>(next_ - start), group_);
      next_ = start + some.back() + width_;
      offsets = offsets.subspan(some.size());
      if (group_.count == DeltaGroup::kFull && !end_group()) return false;
    }
    return true;
  }

  std::optional<FoundDelta> finish() {
    if (next_ == 0 && !out_.empty()) {
      out_[0] = kNoChanges;
      return FoundDelta{.size = 1};
    }
    if (!end_group()) return std::nullopt;
    std::ranges::copy(head_, out_.begin());
    return FoundDelta{static_cast<std::int64_t>(size_), changed_};
  }

 private:
  bool end_group() {
    std::array<std::byte, DeltaGroup::kMostBytes> bytes;
    const size_t size = write_group(group_, width_, bytes.data());
    if (size_ + size > out_.size()) return false;
    std::memcpy(&out_[size_], bytes.data(), size);
    size_ += size;
    changed_ += static_cast<std::int64_t>(group_.count);
    group_.count = 0;
    return true;
  }

  size_t width_;
  std::span<std::byte> out_;
  std::vector<std::byte> head_;
  size_t size_;
  size_t next_ = 0;  // The offset just past the last change.
  std::int64_t changed_ = 0;
  DeltaGroup group_;
};

// `snapshot` is null, or is where `before` lies.
std::optional<FoundDelta> find_and_copy(std::span<const std::byte> before,
                                        std::span<const std::byte> after, size_t width,
                                        std::span<std::byte> out, std::byte* snapshot) {
  const size_t size = after.size();
  if (before.size() != size) fail("{} bytes cannot be compared with {}", before.size(), size);
  if (size == 0) return std::nullopt;
  DeltaWriter writer(size, width, out.first(std::min(out.size(), size - 1)));
  std::array<std::uint16_t, kMostCompared + kSpareOffsets> offsets;
  for (size_t start = 0; start < size; start += kMostCompared) {
    const std::span found(offsets.data(), find_differences(&before[start], &after[start],
                                                           std::min(kMostCompared, size - start),
                                                           width, offsets.data()));
    if (!writer.add(before.data(), after.data(), start, found)) {
      if (snapshot != nullptr) std::memcpy(snapshot + start, &after[start], size - start);
      return std::nullopt;
    }
    if (snapshot != nullptr) copy_changes(&after[start], snapshot + start, width, found);
  }
  return writer.finish();
}

// Goes through the groups in turn. `taken` counts the bytes of those that are done.
std::int64_t take_groups(std::span<const std::byte> groups, size_t width, bool back,
                         std::span<std::byte> data, size_t& taken) {
  std::int64_t changed = 0;
  DeltaGroup group;
  while (taken < groups.size() || !back) {
    const size_t size = read_group(groups.subspan(taken), width, group);
    const bool is_last = group.count < DeltaGroup::kFull;
    if (is_last && taken + size < groups.size()) {
      fail("the changes are damaged: bytes follow the last");
    }
    data = take_steps(group, width, back, data);
    taken += size;
    changed += static_cast<std::int64_t>(group.count);
    if (is_last) break;
  }
  return changed;
}

}  // namespace

std::optional<FoundDelta> find_delta(std::span<const std::byte> before,
                                     std::span<const std::byte> after, std::int64_t width,
                                     std::span<std::byte> out) {
  return find_and_copy(before, after, checked_width(after.size(), width), out, nullptr);
}

std::optional<FoundDelta> advance_snapshot(std::span<std::byte> snapshot,
                                           std::span<const std::byte> after, std::int64_t width,
                                           std::span<std::byte> out) {
  return find_and_copy(snapshot, after, checked_width(after.size(), width), out, snapshot.data());
}

std::int64_t apply_delta(std::span<const std::byte> delta, std::int64_t width,
                         std::span<std::byte> data) {
  const size_t element = checked_width(data.size(), width);
  if (delta.size() == 1 && delta[0] == kNoChanges) return 0;
  const std::vector<std::byte> head = delta_head(data.size(), element);
  if (delta.size() < head.size()) fail("the changes are cut short");
  if (!std::ranges::equal(head, delta.first(head.size()))) {
    fail("the changes are not for {} elements of {} bytes", data.size() / element, element);
  }
  const auto groups = delta.subspan(head.size());
  size_t taken = 0;
  try {
    return take_groups(groups, element, false, data, taken);
  } catch (const Error&) {
    // Cheaper than reading every sound delta twice.
    size_t taken_back = 0;
    take_groups(groups.first(taken), element, true, data, taken_back);
    throw;
  }
}

}  // namespace reloom
