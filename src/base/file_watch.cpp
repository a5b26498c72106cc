#include "base/file_watch.h"

#include <mutex>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace reloom {

FileWatch::FileWatch(const File& file) {
  const struct stat status = file.status();
  identity_ = File::identity_from(status);
  changed_ns_ = nanoseconds(status.st_ctim);
  standing_ = standing_of(file, status);
}

FileWatch::Standing FileWatch::standing_of(const File& file, const struct stat& status) {
  std::error_code unknown;
  const fs::path path =
      fs::read_symlink(fmt::format("/proc/self/fd/{}", file.descriptor()), unknown);
  const auto folder = File::identity_of(path.parent_path());
  return {path.filename(), folder ? folder->inode : 0,
          status.st_nlink, status.st_mode,
          status.st_uid,   status.st_gid};
}

bool FileWatch::is_unchanged(const File& file) {
  struct stat status = file.status();
  if (File::identity_from(status) != identity_) return false;
  const std::scoped_lock lock(mutex_);
  if (written_ || nanoseconds(status.st_ctim) == changed_ns_) return !written_;
  status = file.status();  // Another thread may have taken a later look.
  if (nanoseconds(status.st_ctim) == changed_ns_) return true;
  changed_ns_ = nanoseconds(status.st_ctim);
  const Standing before = std::exchange(standing_, standing_of(file, status));
  written_ = before == standing_ || File::identity_from(status) != identity_;
  return !written_;
}

}  // namespace reloom
