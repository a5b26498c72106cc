#pragma once

#include <vector>

#include "plan/encoder.h"
#include "plan/journal.h"
#include "plan/plan.h"

namespace reloom {

// Makes a task's bytes in memory, and writes them. One for each thread.
//
// It writes no byte that is not final, so that a run that was given up for dead can do no harm to
// the one that goes on with its files.
class TaskBuilder {
 public:
  // The most that one holds for these tasks.
  static int64_t memory_for(std::span<const Task> tasks);

  // `base` and `peaks` are as for an Encoder.
  TaskBuilder(CheckedReader& reader, CheckedReader* base, Peaks& peaks,
              std::span<const Task> tasks);

  void build(const Task& task, TaskRecord& record);
  // Of the task that was built last.
  void write(FileWriter& writer, TaskRecord& record) const;

 private:
  struct Run {
    int64_t offset;  // In the file.
    std::byte* data;
    int64_t size;
  };

  void encode(const Task& task, std::byte* data, Losses& losses);

  Worker worker_;
  Encoder encoder_;
  Buffer by_products_;
  int64_t largest_;
  std::vector<Run> runs_;
};

// Adds the band's requests, unless it is a copy or needs a release's values: that is made at once.
void request_band(const OutputTensor& tensor, const Box& band, std::byte* out, Worker& worker);

}  // namespace reloom
