#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file_writer.h"
#include "plan/losses.h"

namespace reloom {

// What finishing a file needs from one of its tasks, once that has run.
struct TaskRecord {
  size_t task = 0;                  // Counted within the file.
  std::vector<std::uint32_t> crcs;  // Of its bands that share one.
  std::vector<Leftover> leftovers;
  Losses losses;
};

// Which tasks and files are on the disk, as told by any number of runs that share a folder. Each
// appends only to files of its own, and an entry that is torn or damaged counts as not written.
// docs/clusters.md has the format.
class Journal {
 public:
  // `run` is a name that no other has. Unless the output is `flushed`, this run's entries hold
  // only until the machine restarts, and only for runs that do not flush either.
  Journal(fs::path folder, std::string run, bool flushed);

  // Empty unless the file is complete.
  [[nodiscard]] std::optional<Losses> finished(size_t file) const;
  // `cut` tells how the file is cut into tasks. Records of another cut are of no use.
  [[nodiscard]] std::vector<TaskRecord> records(size_t file, std::uint32_t cut) const;
  // For a file that is gone.
  void forget(size_t file);

  // The bytes must be flushed before either is called, and their sources' CRCs have passed.
  void add(size_t file, std::uint32_t cut, std::span<const TaskRecord* const> records);
  void finish(size_t file, const Losses& losses);
  // Whether this run has called either.
  [[nodiscard]] bool has_grown() const { return has_grown_; }

 private:
  [[nodiscard]] std::vector<std::string> entries(size_t file, std::string_view suffix) const;
  void append(size_t file, std::string_view suffix, const std::string& content, bool flush);
  void remove(size_t file, std::string_view suffix);

  fs::path folder_;
  std::string run_;
  std::string boot_;                                             // Empty if the output is flushed.
  std::map<size_t, std::map<std::string, std::int64_t>> names_;  // With the bytes that we wrote.
  bool has_grown_ = false;
};

}  // namespace reloom
