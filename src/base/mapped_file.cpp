#include "base/mapped_file.h"

#include <sys/mman.h>

#include <cstring>

#include "base/error.h"
#include "base/file_watch.h"

namespace reloom {

MappedFile::MappedFile(const Blob& blob, fs::path path, std::shared_ptr<FileWatch> watch,
                       bool stays_open)
    : Blob(blob.name(), blob.size()), path_(std::move(path)), watch_(std::move(watch)) {
  File file = File::open(path_);
  if (!watch_->is_unchanged(file)) {
    fail("{} changed after it was opened; wait until nothing writes to it", name());
  }
  watch_->sample(file);
  void* pages =
      ::mmap(nullptr, static_cast<size_t>(size()), PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (pages == MAP_FAILED) fail_system("map", path_);
  data_ = static_cast<std::byte*>(pages);
  if (stays_open) file_ = std::move(file);
}

MappedFile::~MappedFile() { ::munmap(data_, static_cast<size_t>(size())); }

void MappedFile::check_unchanged() const {
  if (!(file_ ? watch_->is_unchanged(*file_) : watch_->is_unchanged(File::open(path_)))) {
    fail("{} was overwritten while its weights were in use; load the model again", name());
  }
}

void MappedFile::read_checked(std::int64_t offset, std::span<std::byte> out) const {
  std::memcpy(out.data(), data_ + offset, out.size());
}

}  // namespace reloom
