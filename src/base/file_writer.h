#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"

namespace reloom {

// A few bytes of a file that have yet to be written.
struct Leftover {
  std::int64_t offset = 0;
  std::string bytes;
};

// Fills a file of known size with large writes, from any thread and in any order. If the file
// exists, what it holds is kept.
//
// Where the file system allows, they bypass the page cache: that saves a copy, and a model larger
// than memory does not push its own source out. Such writes must be whole pages. The ragged ends
// are left over for finish(), since mixing the two kinds of write at one time is not safe
// everywhere.
class FileWriter {
 public:
  FileWriter(const fs::path& path, std::int64_t size, bool flush);

  // `bytes` should lie at the same offset from a multiple of this as `offset` does.
  static std::int64_t alignment();

  void write(std::int64_t offset, std::span<const std::byte> bytes,
             std::vector<Leftover>& leftovers);
  // Of the writes that have returned, if the writer was made to flush.
  void flush() const;
  // After every write has returned.
  void finish(std::span<const Leftover> leftovers);

 private:
  File file_;
  std::optional<File> direct_;
  std::atomic<bool> direct_refused_ = false;
  bool flush_;
};

}  // namespace reloom
