#pragma once

#include <map>
#include <mutex>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/fork.h"
#include "source/source.h"

namespace reloom {

// Reads a source's chunks for one operation, from any thread, and checks their CRCs on the way.
// Reads may come in any order and size: each one's CRC is joined to its neighbours'.
class CheckedReader {
 public:
  explicit CheckedReader(const Source& source)
      : source_(source), verified_(source.chunks().size()) {}

  [[nodiscard]] const Source& source() const { return source_; }

  // `offset` is in the chunk's blob. Throws if this read completes a chunk that is damaged.
  void read(const SourceChunk& chunk, int64_t offset, std::span<std::byte> out);

  // Reads what is left of each chunk that was read in part. Once it returns, all that was read is
  // known to be intact. No other thread may be reading. It polls the runner, if given one.
  void settle(const Runner* runner = nullptr);
  // The bytes that settle() would read. No other thread may be reading.
  [[nodiscard]] int64_t unsettled() const { return unsettled_; }

 private:
  struct Run {
    int64_t end = 0;
    std::uint32_t crc = 0;
  };
  using Runs = std::map<int64_t, Run>;  // By first byte. They neither overlap nor touch.

  // The bytes under one CRC.
  struct Record {
    size_t number = 0;  // That of its first chunk. Those of stripes follow the chunks'.
    const Blob* blob = nullptr;
    Checksum checksum;
    const SourceChunk* chunk = nullptr;  // One that lies in it, for messages.
  };
  struct Progress {
    Record record;
    Runs runs;
  };

  size_t number_of_stripe(const Blob* blob, int64_t offset);
  void read_record(const Record& record, int64_t offset, std::span<std::byte> out);
  [[nodiscard]] bool is_new(const Record& record, int64_t begin, int64_t end) const;
  void add_run(const Record& record, int64_t begin, Run run);

  const Source& source_;
  ForkSafeMutex mutex_;
  std::map<std::pair<const Blob*, int64_t>, size_t> stripe_numbers_;  // By where the CRC starts.
  std::unordered_map<size_t, Progress> unfinished_;
  std::vector<bool> verified_;
  int64_t unsettled_ = 0;
};

// With no reader, no CRC is checked.
void read_chunk(CheckedReader* reader, const SourceChunk& chunk, int64_t offset,
                std::span<std::byte> out);

// Bytes that are made from other chunks of the same source. Reading it directly checks no CRC; a
// CheckedReader does.
class DerivedBlob : public Blob {
 public:
  using Blob::Blob;

  // Of a range that lies inside it.
  virtual void read_through(CheckedReader* reader, int64_t offset,
                            std::span<std::byte> out) const = 0;

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const final {
    read_through(nullptr, offset, out);
  }
};

}  // namespace reloom
