#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/folder.h"

namespace reloom {

struct FolderPlan;

// A folder that output may go to.
class Destination {
 public:
  // Throws if `path` is taken, unless it is an empty folder, or `overwrite` is set and it holds one
  // checkpoint, nothing that the output can neither replace nor keep, and none of `inputs`. Changes
  // nothing on disk. `plan` must outlive this. Only an early check, which is laxer, may leave it
  // out.
  Destination(const fs::path& path, bool overwrite, std::span<const fs::path> inputs,
              const FolderPlan* plan = nullptr);

  // What path() would be.
  static fs::path resolve(const fs::path& path);

  [[nodiscard]] const fs::path& path() const { return path_; }
  // Whether the folder itself must stay, so that output is built inside it: a mount point, the
  // working directory, another user's or group's, one whose parent we may not write, or one with
  // another run's leftovers.
  [[nodiscard]] bool in_place() const { return in_place_; }

  // Where the folder that output is built in goes.
  [[nodiscard]] fs::path home() const { return in_place_ ? path_ : path_.parent_path(); }

  // The names in it that output would replace, checked anew as in the constructor.
  [[nodiscard]] std::vector<std::string> checkpoint_entries() const;
  // Gives the folder that will take its place the same access rights.
  void share_access_with(const fs::path& output) const;
  // Gives the finished output those as they are now, and the files here that must be kept.
  void hand_down_to(const fs::path& output, bool flush) const;
  void check_space(std::int64_t bytes) const;

 private:
  fs::path path_;  // Canonical.
  bool overwrite_;
  const FolderPlan* plan_;
  bool in_place_ = false;
};

}  // namespace reloom
