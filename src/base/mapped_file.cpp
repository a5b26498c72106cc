#include "base/mapped_file.h"

#include <sys/mman.h>

#include <cstring>

#include "base/error.h"

namespace reloom {

MappedFile::MappedFile(std::string name, fs::path path, const File::Identity& identity)
    : Blob(std::move(name), identity.size), path_(std::move(path)), identity_(identity) {
  const File file = File::open(path_);
  if (file.identity() != identity_) {
    fail("{} changed after it was opened; wait until nothing writes to it", this->name());
  }
  void* pages =
      ::mmap(nullptr, static_cast<size_t>(size()), PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (pages == MAP_FAILED) fail_system("map", path_);
  data_ = static_cast<std::byte*>(pages);
}

MappedFile::~MappedFile() { ::munmap(data_, static_cast<size_t>(size())); }

void MappedFile::check_unchanged() const {
  const std::optional<File::Identity> now = File::identity_of(path_);
  if (now && now->inode == identity_.inode && *now != identity_) {
    fail("{} was overwritten while its weights were in use; load the model again", name());
  }
}

void MappedFile::read_checked(std::int64_t offset, std::span<std::byte> out) const {
  std::memcpy(out.data(), data_ + offset, out.size());
}

}  // namespace reloom
