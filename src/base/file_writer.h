#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/file.h"

namespace reloom {

// Fills a new file of known size with large writes, from any thread and in any order.
//
// Where the file system allows, they bypass the page cache: that saves a copy, and a model larger
// than memory does not push its own source out. Such writes must be whole pages. The ragged ends
// are kept until finish(), since mixing the two kinds of write at one time is not safe everywhere.
class FileWriter {
 public:
  FileWriter(const fs::path& path, std::int64_t size, bool flush);

  // `bytes` should lie at the same offset from a multiple of this as `offset` does.
  static std::int64_t alignment();

  void write(std::int64_t offset, std::span<const std::byte> bytes);
  // For a few bytes. They are written by finish(), in the order given, over any others.
  void write_last(std::int64_t offset, std::span<const std::byte> bytes);
  // After every write has returned.
  void finish();

 private:
  File file_;
  std::optional<File> direct_;
  std::atomic<bool> direct_refused_ = false;
  bool flush_;
  std::mutex mutex_;
  std::vector<std::pair<std::int64_t, std::vector<std::byte>>> last_;
};

}  // namespace reloom
