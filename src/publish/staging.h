#pragma once

#include <string>
#include <vector>

#include "publish/destination.h"

namespace reloom {

// Makes a folder and those above it. At the end of the scope, it removes any that are still empty.
class MadeFolders {
 public:
  MadeFolders(const fs::path& folder, bool flush);
  MadeFolders(const MadeFolders&) = delete;
  MadeFolders& operator=(const MadeFolders&) = delete;
  ~MadeFolders() { remove_empty(); }

 private:
  void remove_empty() noexcept;

  std::vector<fs::path> made_;  // Outermost first.
};

// A hidden folder that only this run uses, and that is removed with all in it.
class PrivateFolder {
 public:
  explicit PrivateFolder(const fs::path& parent);
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;
  ~PrivateFolder();

  [[nodiscard]] const fs::path& path() const { return path_; }
  void keep() { path_.clear(); }

 private:
  fs::path path_;
};

// A folder whose name ends so is being deleted, and any run may finish that.
constexpr std::string_view kDiscardedSuffix = ".discarded";

// Removes those from `parent`, and the private folders that killed runs on this machine left there.
void remove_abandoned(const fs::path& parent);

// Where output that cannot be resumed is built. It is removed unless it is published.
class Staging {
 public:
  Staging(Destination destination, bool flush);

  [[nodiscard]] fs::path path() const;
  // The files must be flushed already. An earlier checkpoint is removed only after this succeeded.
  void publish();

 private:
  Destination destination_;
  bool flush_;
  MadeFolders parents_;
  PrivateFolder stage_;
};

}  // namespace reloom
