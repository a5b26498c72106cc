#pragma once

#include <span>

#include "publish/staging.h"

namespace reloom {

// Where one file may be written, as an absolute path. Throws if `path` is a folder or one of
// `inputs`, or is taken and `overwrite` is not set. Changes nothing on disk.
fs::path file_destination(const fs::path& path, bool overwrite, std::span<const fs::path> inputs);

// A file that is built in a hidden folder beside its destination, and appears whole or not at all.
class StagedFile {
 public:
  // `destination` is from file_destination().
  StagedFile(fs::path destination, bool overwrite, bool flush);

  [[nodiscard]] const File& file() const { return file_; }
  void publish();

 private:
  fs::path destination_;
  bool overwrite_;
  bool flush_;
  MadeFolders parents_;
  PrivateFolder stage_;
  File file_;
};

}  // namespace reloom
