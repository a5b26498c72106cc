#pragma once

#include "base/blob.h"
#include "base/file.h"

namespace reloom {

// A file in memory, for weights that are used again and again. It outlives the file's name.
class MappedFile final : public Blob {
 public:
  // `identity` is what the file must still be.
  MappedFile(std::string name, fs::path path, const File::Identity& identity);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() override;

  [[nodiscard]] const std::byte* data() const override { return data_; }
  // Throws if the file was written to in place, which a mapping would follow without a word.
  void check_unchanged() const;

 private:
  void read_checked(std::int64_t offset, std::span<std::byte> out) const override;

  fs::path path_;
  File::Identity identity_;
  std::byte* data_ = nullptr;
};

// Null unless `blob` is from open_blob().
std::shared_ptr<const MappedFile> map_blob(const Blob& blob);

}  // namespace reloom
