#include "source/checked_reader.h"

#include "base/buffer.h"
#include "base/crc32.h"
#include "base/runner.h"

namespace reloom {

void CheckedReader::read(const SourceChunk& chunk, int64_t offset, std::span<std::byte> out) {
  if (!chunk.payload().checksum) return chunk.blob().read(offset, out);
  // In steps, so that the CRC finds the bytes still in the cache.
  constexpr size_t kStep = 512 * kKiB;
  while (!out.empty()) {
    const std::span<std::byte> part = out.first(std::min(out.size(), kStep));
    const int64_t end = offset + std::ssize(part);
    chunk.blob().read(offset, part);
    std::unique_lock lock(mutex_);
    if (is_new(chunk, offset, end)) {
      lock.unlock();
      const Run run{end, crc32(part)};
      lock.lock();
      if (is_new(chunk, offset, end)) add_run(chunk, offset, run);
    }
    offset = end;
    out = out.subspan(part.size());
  }
}

// A read that overlaps an earlier one is not counted. settle() fills any gap that this leaves.
bool CheckedReader::is_new(const SourceChunk& chunk, int64_t begin, int64_t end) {
  if (verified_[chunk.record()]) return false;
  const Runs& runs = unfinished_[chunk.record()];
  const auto after = runs.lower_bound(end);
  return after == runs.begin() || std::prev(after)->second.end <= begin;
}

void CheckedReader::add_run(const SourceChunk& chunk, int64_t begin, Run run) {
  Runs& runs = unfinished_[chunk.record()];
  const auto join_next = [&](Runs::iterator first) {
    const auto second = std::next(first);
    if (second == runs.end() || second->first != first->second.end) return;
    const auto [end, crc] = second->second;
    first->second = {end, crc32_join(first->second.crc, crc, end - second->first)};
    runs.erase(second);
  };
  const auto added = runs.emplace(begin, run).first;
  join_next(added);
  if (added != runs.begin()) join_next(std::prev(added));

  const Checksum expected = chunk.payload().checksum.value_or(Checksum{});
  const auto& [first_byte, whole] = *runs.begin();
  if (first_byte != expected.offset || whole.end != expected.offset + expected.length) return;
  const std::uint32_t found = whole.crc;
  unfinished_.erase(chunk.record());
  if (found != expected.crc) {
    fail(
        "{} is damaged: the record of tensor {} at {} has the CRC {:08x}, but {:08x} was "
        "recorded. Copy the file again, or use another checkpoint",
        chunk.blob().name(), chunk.tensor_name(), to_string(chunk.box().origin), found,
        expected.crc);
  }
  verified_[chunk.record()] = true;
}

void CheckedReader::settle(const Runner* runner) {
  Buffer buffer;
  while (!unfinished_.empty()) {
    if (runner != nullptr) runner->poll();
    const auto& [index, runs] = *unfinished_.begin();
    const SourceChunk& chunk = source_.chunks()[index];
    const Checksum range = chunk.payload().checksum.value_or(Checksum{});
    int64_t begin = range.offset;
    if (const auto first = runs.find(begin); first != runs.end()) begin = first->second.end;
    const auto next = runs.upper_bound(begin);
    const int64_t end = next == runs.end() ? range.offset + range.length : next->first;
    if (end <= begin) fail("tensor {} was read outside its record", chunk.tensor_name());
    const int64_t size = std::min(end - begin, 512 * kKiB);
    read(chunk, begin, {buffer.reserve(size), static_cast<size_t>(size)});
  }
  for (const Blob* blob : source_.computed_blobs()) blob->settle(runner);
}

}  // namespace reloom
