#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "plan/journal.h"
#include "plan/plan.h"

namespace reloom {

// One file while it is written: open from its first task to its last, which finishes it.
class OutputFile {
 public:
  // Takes up what the journal, if there is one, knows of the file.
  OutputFile(const PlannedFile& plan, std::span<const Task> tasks, const fs::path& folder,
             bool flush, Journal* journal);

  [[nodiscard]] std::span<const Task> tasks() const { return tasks_; }
  [[nodiscard]] bool is_done(size_t task) const { return left_ == 0 || records_.contains(task); }
  // Once it is finished.
  [[nodiscard]] const Losses& losses() const { return losses_; }

  // Any thread may call these two.
  FileWriter& writer();
  void add(TaskRecord record);

  // Flushes and journals the tasks that were added since the last call. None may be running.
  // False if there were none.
  bool commit();

 private:
  void take_up();
  void finish();

  const PlannedFile& plan_;
  std::span<const Task> tasks_;
  fs::path path_;
  bool flush_;
  Journal* journal_;
  std::uint32_t cut_;

  std::mutex mutex_;
  std::unique_ptr<FileWriter> writer_;
  std::map<size_t, TaskRecord> records_;
  std::vector<const TaskRecord*> uncommitted_;
  size_t left_;
  Losses losses_;
};

// Whether a file of the planned size is there.
bool is_laid_out(const PlannedFile& file, const fs::path& folder);

}  // namespace reloom
