#pragma once

#include <string>
#include <vector>

#include "checkpoint/destination.h"

namespace reloom {

// A hidden folder in which output is built, and which is removed unless it is published.
// It needs only mkdir and rename, so it works on NFS. Runs never share one.
class Staging {
 public:
  // Also clears away what killed runs on this machine left beside it.
  Staging(Destination destination, bool flush);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] const fs::path& path() const { return output_; }
  // Makes the folders that a file at this relative path needs.
  void make_folders_for(const fs::path& file);
  // The files must be flushed already. An earlier checkpoint is removed only after this succeeded.
  void publish();

 private:
  void swap_folders();
  void swap_entries();
  void clean_up() noexcept;

  Destination destination_;
  bool flush_;
  std::vector<fs::path> made_parents_;  // Outermost first.
  fs::path work_;
  fs::path output_;
  fs::path replaced_;
  std::vector<fs::path> subfolders_;
  bool published_ = false;
};

}  // namespace reloom
