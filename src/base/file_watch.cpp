#include "base/file_watch.h"

#include <algorithm>
#include <mutex>
#include <span>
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

std::string FileWatch::read_samples(const File& file) const {
  constexpr std::int64_t kSamples = 16;
  const std::int64_t part = size() / kSamples;
  const std::int64_t length = std::min<std::int64_t>(part, 256);
  std::string samples(static_cast<size_t>(kSamples * length), '\0');
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(samples));
  for (std::int64_t index = 0; index < kSamples; ++index) {
    file.read(index * part + (part - length) / 2, bytes.subspan(index * length, length));
  }
  return samples;
}

void FileWatch::sample(const File& file) {
  const std::scoped_lock lock(mutex_);
  if (samples_.empty()) samples_ = read_samples(file);
}

bool FileWatch::is_unchanged(const File& file) {
  struct stat status = file.status();
  if (File::identity_from(status) != identity_) return false;
  const std::scoped_lock lock(mutex_);
  if (written_ || nanoseconds(status.st_ctim) == changed_ns_) return !written_;
  status = file.status();  // Another thread may have taken a later look.
  if (nanoseconds(status.st_ctim) == changed_ns_) return true;
  Standing standing = standing_of(file, status);
  written_ = standing == standing_ || File::identity_from(status) != identity_ ||
             (!samples_.empty() && samples_ != read_samples(file));
  changed_ns_ = nanoseconds(status.st_ctim);
  standing_ = std::move(standing);
  return !written_;
}

}  // namespace reloom
