#include "source/checked_reader.h"

#include "base/buffer.h"
#include "base/crc32.h"
#include "base/runner.h"
#include "containers/striped_blob.h"

namespace reloom {

void CheckedReader::read(const SourceChunk& chunk, int64_t offset, std::span<std::byte> out) {
  if (const std::optional<Checksum>& checksum = chunk.payload().checksum) {
    return read_record({chunk.record(), &chunk.blob(), *checksum, &chunk}, offset, out);
  }
  if (const auto* derived = dynamic_cast<const DerivedBlob*>(&chunk.blob())) {
    derived->check_range(offset, std::ssize(out));
    return derived->read_through(this, offset, out);
  }
  const auto* striped = dynamic_cast<const StripedBlob*>(&chunk.blob());
  if (striped == nullptr) return chunk.blob().read(offset, out);
  striped->split(offset, out, [&](const Stripe& stripe, int64_t from, std::span<std::byte> part) {
    if (!stripe.checksum) return stripe.blob->read(from, part);
    const size_t number = number_of_stripe(stripe.blob.get(), stripe.checksum->offset);
    read_record({number, stripe.blob.get(), *stripe.checksum, &chunk}, from, part);
  });
}

size_t CheckedReader::number_of_stripe(const Blob* blob, int64_t offset) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, added] = stripe_numbers_.try_emplace({blob, offset}, verified_.size());
  if (added) verified_.push_back(false);
  return entry->second;
}

void CheckedReader::read_record(const Record& record, int64_t offset, std::span<std::byte> out) {
  // In steps, so that the CRC finds the bytes still in the cache.
  constexpr size_t kStep = 512 * kKiB;
  while (!out.empty()) {
    const std::span<std::byte> part = out.first(std::min(out.size(), kStep));
    const int64_t end = offset + std::ssize(part);
    record.blob->read(offset, part);
    std::unique_lock lock(mutex_);
    if (is_new(record, offset, end)) {
      lock.unlock();
      const Run run{end, crc32(part)};
      lock.lock();
      if (is_new(record, offset, end)) add_run(record, offset, run);
    }
    offset = end;
    out = out.subspan(part.size());
  }
}

// A read that overlaps an earlier one is not counted. settle() fills any gap that this leaves.
bool CheckedReader::is_new(const Record& record, int64_t begin, int64_t end) const {
  if (verified_[record.number]) return false;
  const auto found = unfinished_.find(record.number);
  if (found == unfinished_.end()) return true;
  const Runs& runs = found->second.runs;
  const auto after = runs.lower_bound(end);
  return after == runs.begin() || std::prev(after)->second.end <= begin;
}

void CheckedReader::add_run(const Record& record, int64_t begin, Run run) {
  const Checksum& expected = record.checksum;
  const auto [entry, is_first] = unfinished_.try_emplace(record.number, Progress{record, {}});
  unsettled_ += (is_first ? expected.length : 0) - (run.end - begin);
  Runs& runs = entry->second.runs;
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

  const auto& [first_byte, whole] = *runs.begin();
  if (first_byte != expected.offset || whole.end != expected.offset + expected.length) return;
  const std::uint32_t found = whole.crc;
  unfinished_.erase(entry);
  if (found != expected.crc) {
    const SourceChunk& chunk = *record.chunk;
    fail(
        "{} is damaged: the record of tensor {} at {} has the CRC {:08x}, but {:08x} was "
        "recorded. Copy the file again, or use another checkpoint",
        record.blob->name(), chunk.tensor_name(), to_string(chunk.box().origin), found,
        expected.crc);
  }
  verified_[record.number] = true;
}

void CheckedReader::settle(const Runner* runner) {
  Buffer buffer;
  while (!unfinished_.empty()) {
    if (runner != nullptr) runner->poll();
    const Record record = unfinished_.begin()->second.record;  // Finishing it erases the entry.
    const Runs& runs = unfinished_.begin()->second.runs;
    const Checksum& range = record.checksum;
    int64_t begin = range.offset;
    if (const auto first = runs.find(begin); first != runs.end()) begin = first->second.end;
    const auto next = runs.upper_bound(begin);
    const int64_t end = next == runs.end() ? range.offset + range.length : next->first;
    if (end <= begin) fail("tensor {} was read outside its record", record.chunk->tensor_name());
    const int64_t size = std::min(end - begin, 512 * kKiB);
    read_record(record, begin, {buffer.reserve(size), static_cast<size_t>(size)});
  }
  for (const Blob* blob : source_.computed_blobs()) blob->settle(runner);
}

void read_chunk(CheckedReader* reader, const SourceChunk& chunk, int64_t offset,
                std::span<std::byte> out) {
  if (reader == nullptr) return chunk.blob().read(offset, out);
  reader->read(chunk, offset, out);
}

}  // namespace reloom
