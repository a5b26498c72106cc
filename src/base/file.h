#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace reloom {

namespace fs = std::filesystem;

// An open file. Transfers are whole or throw, and errors name the file.
class File {
 public:
  // Tells whether a path still holds the file that it held before.
  struct Identity {
    std::uint64_t inode = 0;
    std::int64_t size = 0;
    std::int64_t modified_ns = 0;
    bool operator==(const Identity&) const = default;
  };

  // Regular files only: a pipe or a device would block or never end.
  static File open(const fs::path& path);
  // The file must not exist.
  static File create(const fs::path& path);
  // To write. What an existing file holds is kept.
  static File open_or_create(const fs::path& path);
  // For writes that bypass the page cache. Empty where the file system has no such thing.
  static std::optional<File> open_direct(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] struct stat status() const;
  [[nodiscard]] Identity identity() const { return identity_from(status()); }
  static Identity identity_from(const struct stat& status);
  // Empty if there is no such file.
  static std::optional<Identity> identity_of(const fs::path& path);
  [[nodiscard]] int descriptor() const { return descriptor_; }

  void read(std::int64_t offset, std::span<std::byte> out) const;
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;
  // False if the file system rejects the alignment of a direct write.
  [[nodiscard]] bool try_write(std::int64_t offset, std::span<const std::byte> bytes) const;
  // Sets the size, and claims the blocks where the file system can.
  void reserve(std::int64_t size) const;
  // Asks the kernel to begin writing a range out, without waiting for it.
  void start_flush(std::int64_t offset, std::int64_t length) const;
  void flush() const;
  // Network file systems report failed writes here.
  void close();

 private:
  File(int descriptor, fs::path path);
  int descriptor_;
  fs::path path_;
};

std::int64_t nanoseconds(const timespec& time);

// What shows, on any machine, whether a file is still the same.
struct FileStamp {
  std::string name;  // Without its folder.
  std::int64_t size = 0;
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0;  // No program can set this one back.
};

// While one lives, it stamps each file that its thread opens to read. So no reader can forget one,
// and the stamp is of the very file that was opened.
class FileStamps {
 public:
  FileStamps();
  FileStamps(const FileStamps&) = delete;
  FileStamps& operator=(const FileStamps&) = delete;
  ~FileStamps();

  std::vector<FileStamp> stamps;

 private:
  FileStamps* outer_;
};

// Throws a SystemError for errno, as in "cannot `action` `path`: reason".
[[noreturn]] void fail_system(std::string_view action, const fs::path& path);

std::string read_file(const fs::path& path, std::int64_t max_size);
void write_file(const fs::path& path, std::string_view content, bool flush);
void flush_folder(const fs::path& path);
// False if it exists already.
bool make_folder(const fs::path& path);
// If there is one.
void remove_file(const fs::path& path);

// Both follow links and never throw.
bool is_file(const fs::path& path);
bool is_folder(const fs::path& path);

// Sorted. Empty if `path` is no folder.
std::vector<std::string> list_folder(const fs::path& path);

// `folder / name`, for a name that an index gave: it may not be absolute or climb out.
fs::path path_inside(const fs::path& folder, std::string_view name);

// Throws if `start`, a file's first bytes, is what Git leaves in place of a file not fetched.
void refuse_lfs_pointer(std::string_view start, std::string_view file_name);

}  // namespace reloom
