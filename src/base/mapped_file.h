#pragma once

#include <memory>
#include <optional>

#include "base/blob.h"
#include "base/file.h"

namespace reloom {

class FileWatch;

// A file in memory, for weights that are used again and again.
class MappedFile final : public Blob {
 public:
  // `watch` knows what the file must still be. One that `stays_open` may be moved or deleted.
  MappedFile(const Blob& blob, fs::path path, std::shared_ptr<FileWatch> watch, bool stays_open);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() override;

  [[nodiscard]] const std::byte* data() const override { return data_; }
  // Throws if the file was written to in place, which a mapping would follow without a word.
  void check_unchanged() const;

 private:
  void read_checked(std::int64_t offset, std::span<std::byte> out) const override;

  fs::path path_;
  std::shared_ptr<FileWatch> watch_;
  std::optional<File> file_;
  std::byte* data_ = nullptr;
};

// Null unless `blob` is from open_blob().
std::shared_ptr<const MappedFile> map_blob(const Blob& blob, bool stays_open);

}  // namespace reloom
