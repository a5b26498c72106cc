#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/stop_point.h"
#include "base/text.h"

namespace reloom {
namespace {

int open_descriptor(const fs::path& path, int flags) {
  int descriptor = -1;
  do {
    descriptor = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
  } while (descriptor < 0 && errno == EINTR);
  return descriptor;
}

thread_local FileStamps* stamping = nullptr;

}  // namespace

std::int64_t nanoseconds(const timespec& time) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
                                   static_cast<std::uint64_t>(time.tv_nsec));
}

void fail_system(std::string_view action, const fs::path& path) {
  const int code = errno;
  const bool full = code == ENOSPC || code == EDQUOT;
  throw SystemError(printable(fmt::format(
      "cannot {} {}: {}{}", action, path.string(), std::generic_category().message(code),
      full ? "; free some space or choose another destination" : "")));
}

FileStamps::FileStamps() : outer_(std::exchange(stamping, this)) {}

FileStamps::~FileStamps() { stamping = outer_; }

File::File(int descriptor, fs::path path) : descriptor_(descriptor), path_(std::move(path)) {}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe waits for a writer.
  const int descriptor = open_descriptor(path, O_RDONLY | O_NONBLOCK);
  if (descriptor < 0) fail_system("open", path);
  File file(descriptor, path);
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode)) fail("{} is not a file", path.string());
  if (stamping != nullptr) {
    stamping->stamps.push_back({path.filename(), status.st_size, nanoseconds(status.st_mtim),
                                nanoseconds(status.st_ctim)});
  }
  return file;
}

File File::create(const fs::path& path) {
  const int descriptor = open_descriptor(path, O_WRONLY | O_CREAT | O_EXCL);
  if (descriptor < 0) fail_system("create", path);
  return {descriptor, path};
}

File File::open_or_create(const fs::path& path) {
  const int descriptor = open_descriptor(path, O_WRONLY | O_CREAT | O_NOFOLLOW);
  if (descriptor < 0) fail_system("create", path);
  return {descriptor, path};
}

std::optional<File> File::open_direct(const fs::path& path) {
  const int descriptor = open_descriptor(path, O_WRONLY | O_DIRECT);
  if (descriptor < 0) return std::nullopt;
  return File(descriptor, path);
}

struct stat File::status() const {
  struct stat result {};
  if (::fstat(descriptor_, &result) != 0) fail_system("examine", path_);
  return result;
}

File::Identity File::identity_from(const struct stat& status) {
  return {status.st_ino, status.st_size, nanoseconds(status.st_mtim)};
}

std::optional<File::Identity> File::identity_of(const fs::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  return identity_from(status);
}

void File::read(std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    stop_point();
    const ssize_t count = ::pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_system("read", path_);
    if (count == 0) fail("{} is truncated: it ends before byte {}", path_.string(), offset + 1);
    offset += count;
    out = out.subspan(static_cast<size_t>(count));
  }
}

bool File::try_write(std::int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    stop_point();
    const ssize_t count = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0 && errno == EINVAL) return false;
    if (count == 0) errno = ENOSPC;
    if (count <= 0) fail_system("write", path_);
    offset += count;
    bytes = bytes.subspan(static_cast<size_t>(count));
  }
  return true;
}

void File::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  if (!try_write(offset, bytes)) fail_system("write", path_);
}

void File::reserve(std::int64_t size) const {
  if (size == 0 || ::fallocate(descriptor_, 0, 0, size) == 0) return;
  if (errno == ENOSPC || errno == EDQUOT || ::ftruncate(descriptor_, size) != 0) {
    fail_system("write", path_);
  }
}

void File::start_flush(std::int64_t offset, std::int64_t length) const {
  // Only a hint: flush() reports what went wrong.
  ::sync_file_range(descriptor_, offset, length, SYNC_FILE_RANGE_WRITE);
}

void File::flush() const {
  if (::fsync(descriptor_) != 0) fail_system("flush", path_);
}

void File::close() {
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) fail_system("write", path_);
}

std::string read_file(const fs::path& path, std::int64_t max_size) {
  const File file = File::open(path);
  const std::int64_t size = file.identity().size;
  if (size > max_size) {
    fail("{} is {}, over the limit of {}", path.string(), format_size(size), format_size(max_size));
  }
  std::string content(static_cast<size_t>(size), '\0');
  file.read(0, std::as_writable_bytes(std::span(content)));
  return content;
}

void write_file(const fs::path& path, std::string_view content, bool flush) {
  File file = File::create(path);
  file.write(0, std::as_bytes(std::span(content)));
  if (flush) file.flush();
  file.close();
}

void flush_folder(const fs::path& path) {
  const int descriptor = open_descriptor(path, O_RDONLY | O_DIRECTORY);
  // A folder that we may write but not list cannot be flushed.
  if (descriptor < 0 && errno == EACCES) return;
  if (descriptor < 0) fail_system("open", path);
  const int code = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  errno = code;
  // Some network and FUSE file systems do not flush folders.
  if (code != 0 && code != EINVAL && code != ENOTSUP) fail_system("flush", path);
}

bool make_folder(const fs::path& path) {
  if (::mkdir(path.c_str(), 0777) == 0) return true;
  if (errno != EEXIST) fail_system("create", path);
  return false;
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_system("remove", path);
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

fs::path path_inside(const fs::path& folder, std::string_view name) {
  const fs::path relative(name);
  if (name.empty() || name.find('\0') != std::string_view::npos || relative.is_absolute() ||
      std::ranges::any_of(relative, [](const fs::path& part) { return part == ".."; })) {
    fail("the path '{}' leads out of {}", name, folder.string());
  }
  return folder / relative;
}

std::vector<std::string> list_folder(const fs::path& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  errno = error.value();
  if (error && errno != ENOENT && errno != ENOTDIR) fail_system("list", path);
  std::ranges::sort(names);
  return names;
}

void refuse_lfs_pointer(std::string_view start, std::string_view file_name) {
  if (start.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
         file_name);
  }
}

}  // namespace reloom
