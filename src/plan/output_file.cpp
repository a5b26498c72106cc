#include "plan/output_file.h"

#include "containers/bytes.h"

namespace reloom {
namespace {

std::uint32_t cut_of(std::span<const Task> tasks) {
  std::string bounds;
  for (const Task& task : tasks) {
    append_little_endian(bounds, task.bands.size(), 8);
    for (const Band& band : task.bands) append_little_endian(bounds, band.offset, 8);
  }
  return crc32_of(bounds);
}

}  // namespace

bool is_laid_out(const PlannedFile& file, const fs::path& folder) {
  const auto identity = File::identity_of(folder / file.path);
  return identity && identity->size == file.size();
}

OutputFile::OutputFile(const PlannedFile& plan, std::span<const Task> tasks, const fs::path& folder,
                       bool flush, Journal* journal)
    : plan_(plan),
      tasks_(tasks),
      path_(folder / plan.path),
      flush_(flush),
      journal_(journal),
      cut_(cut_of(tasks)),
      left_(tasks.size()) {
  if (journal_ == nullptr) return;
  if (is_laid_out(plan, folder)) {
    take_up();
  } else {
    journal_->forget(tasks_.front().file);
  }
}

void OutputFile::take_up() {
  const size_t file = tasks_.front().file;
  if (std::optional<Losses> losses = journal_->finished(file)) {
    losses_ = std::move(*losses);
    left_ = 0;
    return;
  }
  for (TaskRecord& record : journal_->records(file, cut_)) {
    const size_t task = record.task;
    // The last task is left to run, since it is what finishes the file.
    if (task + 1 < tasks_.size() && records_.emplace(task, std::move(record)).second) --left_;
  }
}

FileWriter& OutputFile::writer() {
  const std::scoped_lock lock(mutex_);
  if (!writer_) writer_ = std::make_unique<FileWriter>(path_, plan_.size(), flush_);
  return *writer_;
}

void OutputFile::add(TaskRecord record) {
  const std::scoped_lock lock(mutex_);
  const size_t task = record.task;
  uncommitted_.push_back(&(records_[task] = std::move(record)));
  if (--left_ == 0) finish();
}

void OutputFile::finish() {
  std::vector<Leftover> leftovers = {{0, plan_.header}};
  std::uint32_t whole = 0;
  for (auto& [task, record] : records_) {
    std::ranges::move(record.leftovers, std::back_inserter(leftovers));
    losses_.add(record.losses);
    size_t next = 0;
    for (const Band& band : tasks_[task].bands) {
      if (!band.shares_a_crc()) continue;
      const std::uint32_t crc = record.crcs.at(next++);
      whole = band.is_first() ? crc : crc32_join(whole, crc, band.size);
      if (band.is_last())
        leftovers.push_back({band.offset + band.size, band.segment->frame->tail_with(whole)});
    }
  }
  // Neighbours are joined, since each write may be a round trip to a server.
  std::ranges::sort(leftovers, {}, &Leftover::offset);
  std::vector<Leftover> joined;
  for (Leftover& leftover : leftovers) {
    if (!joined.empty() &&
        joined.back().offset + std::ssize(joined.back().bytes) == leftover.offset) {
      joined.back().bytes += std::exchange(leftover.bytes, {});
    } else {
      joined.push_back(std::move(leftover));
    }
  }
  writer_->finish(joined);
  writer_.reset();
  records_.clear();
}

bool OutputFile::commit() {
  if (journal_ == nullptr || uncommitted_.empty()) return false;
  if (left_ == 0) {
    journal_->finish(tasks_.front().file, losses_);
  } else {
    writer_->flush();
    journal_->add(tasks_.front().file, cut_, uncommitted_);
  }
  uncommitted_ = {};
  return true;
}

}  // namespace reloom
