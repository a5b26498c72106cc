#include "base/blob.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "base/error.h"
#include "base/file.h"
#include "base/file_watch.h"
#include "base/fork.h"
#include "base/made_once.h"
#include "base/mapped_file.h"

namespace reloom {
namespace {

// The descriptors of the blobs that were read last.
class OpenFiles {
 public:
  static OpenFiles& shared() {
    return made_once([] { return OpenFiles(); });
  }

  std::shared_ptr<const File> find(const Blob* owner) {
    const std::scoped_lock lock(mutex_);
    auto* slot = std::ranges::find(slots_, owner, &Slot::owner);
    if (slot == slots_.end()) return nullptr;
    slot->last_use = ++clock_;
    return slot->file;
  }

  void remember(const Blob* owner, std::shared_ptr<const File> file) {
    const std::scoped_lock lock(mutex_);
    *std::ranges::min_element(slots_, {}, &Slot::last_use) = {owner, std::move(file), ++clock_};
  }

  void forget(const Blob* owner) {
    const std::scoped_lock lock(mutex_);
    for (Slot& slot : slots_) {
      if (slot.owner == owner) slot = {};
    }
  }

 private:
  struct Slot {
    const Blob* owner = nullptr;
    std::shared_ptr<const File> file;
    std::uint64_t last_use = 0;
  };

  ForkSafeMutex mutex_;
  std::array<Slot, 64> slots_;
  std::uint64_t clock_ = 0;
};

class FileBlob final : public Blob {
 public:
  FileBlob(const fs::path& path, std::shared_ptr<FileWatch> watch)
      : Blob(path.string(), watch->size()), path_(fs::absolute(path)), watch_(std::move(watch)) {}
  FileBlob(const FileBlob&) = delete;
  FileBlob& operator=(const FileBlob&) = delete;
  ~FileBlob() override { OpenFiles::shared().forget(this); }

  [[nodiscard]] std::shared_ptr<const MappedFile> map(bool stays_open) const {
    return std::make_shared<MappedFile>(*this, path_, watch_, stays_open);
  }

 private:
  void read_checked(std::int64_t offset, std::span<std::byte> out) const override {
    std::shared_ptr<const File> file = OpenFiles::shared().find(this);
    if (!file) {
      file = std::make_shared<File>(File::open(path_));
      OpenFiles::shared().remember(this, file);
    }
    file->read(offset, out);
    if (!watch_->is_unchanged(*file)) {
      fail("{} changed after it was opened; wait until nothing writes to it", name());
    }
  }

  fs::path path_;
  std::shared_ptr<FileWatch> watch_;
};

class MemoryBlob final : public Blob {
 public:
  MemoryBlob(std::string name, std::span<const std::byte> bytes, std::shared_ptr<const void> owner)
      : Blob(std::move(name), std::ssize(bytes)), data_(bytes.data()), owner_(std::move(owner)) {}

  [[nodiscard]] const std::byte* data() const override { return data_; }

 private:
  void read_checked(std::int64_t offset, std::span<std::byte> out) const override {
    std::memcpy(out.data(), data_ + offset, out.size());
  }

  const std::byte* data_;
  std::shared_ptr<const void> owner_;
};

}  // namespace

void Blob::check_range(std::int64_t offset, std::int64_t length) const {
  if (offset < 0 || length < 0 || length > size_ || offset > size_ - length) {
    fail("{} is truncated or damaged: it has {} bytes, but {} are expected at offset {}", name_,
         size_, length, offset);
  }
}

void Blob::read(std::int64_t offset, std::span<std::byte> out) const {
  check_range(offset, std::ssize(out));
  if (!out.empty()) read_checked(offset, out);
}

std::string Blob::read_string(std::int64_t offset, std::int64_t length) const {
  check_range(offset, length);
  std::string bytes(static_cast<size_t>(length), '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

BlobPtr open_blob(const fs::path& path) {
  auto file = std::make_shared<File>(File::open(path));
  auto blob = std::make_shared<FileBlob>(path, std::make_shared<FileWatch>(*file));
  OpenFiles::shared().remember(blob.get(), std::move(file));
  constexpr std::int64_t kLargestPointer = 1024;
  if (blob->size() <= kLargestPointer) {
    refuse_lfs_pointer(blob->read_string(0, blob->size()), blob->name());
  }
  return blob;
}

std::shared_ptr<const MappedFile> map_blob(const Blob& blob, bool stays_open) {
  const auto* file = dynamic_cast<const FileBlob*>(&blob);
  return file == nullptr ? nullptr : file->map(stays_open);
}

BlobPtr memory_blob(std::string name, std::span<const std::byte> bytes,
                    std::shared_ptr<const void> owner) {
  return std::make_shared<MemoryBlob>(std::move(name), bytes, std::move(owner));
}

BlobPtr string_blob(std::string name, std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return memory_blob(std::move(name), std::as_bytes(std::span(*owner)), owner);
}

}  // namespace reloom
