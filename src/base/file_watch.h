#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <string>

#include "base/file.h"
#include "base/fork.h"

namespace reloom {

// Tells, for any thread, whether a file still holds what it held when the watch began.
//
// A writer can set the modification time back, but not the time of the last change of any kind.
// That one also moves when the file is renamed, linked, deleted or given other rights, so it counts
// as a write unless one of those has happened since the last look.
class FileWatch {
 public:
  explicit FileWatch(const File& file);

  [[nodiscard]] std::int64_t size() const { return identity_.size; }
  // Keeps some of its bytes, which must then still be there for a change to be excused.
  void sample(const File& file);
  // `file` is the same descriptor, or a later one for the same path.
  [[nodiscard]] bool is_unchanged(const File& file);

 private:
  struct Standing {
    std::string name;
    std::uint64_t folder = 0;  // Its inode, as moving the folder changes nothing of the file's.
    std::uint64_t links = 0;
    mode_t mode = 0;
    uid_t owner = 0;
    gid_t group = 0;
    bool operator==(const Standing&) const = default;
  };
  static Standing standing_of(const File& file, const struct stat& status);

  [[nodiscard]] std::string read_samples(const File& file) const;

  File::Identity identity_;
  ForkSafeMutex mutex_;
  std::int64_t changed_ns_ = 0;
  Standing standing_;
  std::string samples_;
  bool written_ = false;
};

}  // namespace reloom
