#include "save/writing.h"

#include "base/text.h"
#include "plan/executor.h"
#include "plan/output_file.h"
#include "publish/workspace.h"
#include "save/loss_notes.h"
#include "source/replicas.h"

namespace reloom {
namespace {

constexpr const char* kReplicasChecked = "replicas-checked";

class CancelledWithWorkKept : public Cancelled {
 public:
  explicit CancelledWithWorkKept(std::string message) : message_(std::move(message)) {}
  [[nodiscard]] const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

Range all_files(const SaveJob& job) { return {0, std::ssize(job.plan.weights)}; }

// Neighbours stay together, since they read the same source files.
Range files_of(const SaveJob& job, const Part& part) {
  const int64_t first = all_files(job).size * part.index / part.count;
  return {first, all_files(job).size * (part.index + int64_t{1}) / part.count - first};
}

Written write_files(const SaveJob& job, CheckedReader& reader, Range files, const fs::path& folder,
                    bool flush, Journal* journal) {
  const std::vector<Task> tasks =
      plan_tasks(job.plan.weights, files, BandLimits(job.runner.memory(), job.report.bytes));
  make_folders(job.plan, folder);
  return write_planned_files(reader, {job.plan.weights, tasks, folder, flush, job.base, journal},
                             job.runner);
}

void report_published(const Losses& losses, SaveReport& report) {
  report.published = true;
  report.quantization = losses.report();
  for (std::string& note : quantization_notes(report.quantization))
    report.notes.push_back(std::move(note));
}

class ResumableWriting {
 public:
  ResumableWriting(const SaveJob& job, std::string recipe, SaveStep step)
      : job_(job),
        part_(job.options.part),
        step_(step),
        follows_(step == SaveStep::kHelp || step == SaveStep::kFinish),
        resumes_(job.options.resume || part_ || follows_),
        // Other machines rely on what a part has written.
        flush_(job.options.fsync || part_ || step != SaveStep::kAll),
        work_(Destination::resolve(job.report.path), std::move(recipe), flush_),
        reader_(job.source) {}

  void run() {
    if (!follows_) work_.check_alone(part_, !resumes_);
    if (step_ != SaveStep::kHelp && is_complete_already()) return;
    const Destination destination(job_.report.path, job_.options.overwrite, job_.inputs,
                                  &job_.plan);
    enter(destination);
    try {
      write(destination);
    } catch (const Cancelled& error) {
      if (!keep_or_discard(true)) throw;
      throw CancelledWithWorkKept(with_advice(error));
    } catch (const SystemError& error) {
      check_not_taken_over();
      if (!keep_or_discard(true)) throw;
      throw SystemError(with_advice(error));
    } catch (const Error& error) {
      check_not_taken_over();
      // Before the claim it is the input's fault, and would only come again.
      if (!keep_or_discard(false) || !work_.is_claimed()) throw;
      throw Error(with_advice(error));
    } catch (...) {
      keep_or_discard(true);
      throw;
    }
    if (!job_.report.published) return;
    try {
      work_.remove(&job_.runner);
    } catch (const Error& error) {
      job_.report.notes.push_back(
          fmt::format("warning: the output is complete, but a hidden folder is left beside it: {}",
                      error.what()));
    }
  }

 private:
  // As when a whole job is requeued, or was killed at its very end.
  bool is_complete_already() {
    const Publishing earlier = work_.recover();
    bool complete = resumes_ && earlier == Publishing::kComplete && work_.change().empty();
    if (complete) {
      const std::optional<Losses> losses = losses_of_all();
      if (losses) report_published(*losses, job_.report);
      complete = losses.has_value();
    }
    if (earlier != Publishing::kUndone) work_.remove(&job_.runner);
    if (!complete && resumes_ && !work_.exists() && work_.was_published())
      complete = job_.report.published = true;
    if (complete) job_.report.notes.emplace_back("an earlier run had completed this same output");
    return complete;
  }

  void check_not_taken_over() const {
    try {
      if (work_.exists()) return;
    } catch (const SystemError&) {
      return;  // The first error says more.
    }
    fail("another run has taken over the writing of {}", job_.report.path.string());
  }

  void enter(const Destination& destination) {
    if (work_.exists() && !resumes_) {
      job_.report.notes.emplace_back(
          "starting afresh; --resume would have gone on with an earlier run's work");
      work_.remove(&job_.runner);
    }
    if (!work_.exists()) {
      if (follows_) {
        fail(
            "this machine sees no work begun for {}; all must share its file system, under one "
            "path",
            destination.path().string());
      }
      try {
        destination.check_space(job_.report.bytes);
        created_ = work_.create(destination, part_);
      } catch (const Error&) {
        // Parts that started with this one may have taken their space already.
        if (!part_ || !work_.find()) throw;
      }
      if (created_) return;
      if (!resumes_) fail("another run is writing {}", destination.path().string());
    }
    if (const std::string change = work_.change(); !change.empty()) {
      fail("cannot go on with the earlier work for {}: {}. To start afresh, remove {}",
           destination.path().string(), change, work_.path().string());
    }
    int64_t missing = 0;
    for (int64_t file = own_files().begin; file < own_files().end(); ++file) {
      const PlannedFile& planned = job_.plan.weights[file];
      if (!is_laid_out(planned, work_.output())) missing += planned.size();
    }
    destination.check_space(missing);
    work_.enter(part_);
  }

  [[nodiscard]] Range own_files() const { return part_ ? files_of(job_, *part_) : all_files(job_); }

  void write(const Destination& destination) {
    if ((!part_ || part_->index == 0) && !work_.is_marked(kReplicasChecked)) {
      check_replicas(reader_, job_.runner);
      work_.mark(kReplicasChecked);
    }
    if (step_ == SaveStep::kBegin) return;
    journal_.emplace(work_.journal(), work_.run(), flush_);
    Written written = write_files(job_, reader_, own_files(), work_.output(), flush_, &*journal_);
    if (written.skipped_bytes > 0 && !follows_) {
      job_.report.notes.push_back(
          fmt::format("resumed: {} were written already", format_size(written.skipped_bytes)));
    }
    if (written.bytes > 0 && step_ == SaveStep::kFinish) {
      job_.report.notes.push_back(
          fmt::format("warning: the workers did not finish {}, so that was written here",
                      format_size(written.bytes)));
    }
    job_.runner.poll();
    if (part_) {
      if (step_ == SaveStep::kHelp || !work_.check_in(*part_) || !work_.claim()) return;
      const std::optional<Losses> losses = losses_of_all();
      const auto is_there = [&](const PlannedFile& file) {
        return is_laid_out(file, work_.output());
      };
      if (!losses || !std::ranges::all_of(job_.plan.weights, is_there)) {
        fail("every part has run, but some files are missing; finish with --resume and no --part");
      }
      written.losses = *losses;
    } else if (!work_.claim()) {
      fail("another run is publishing to {}", destination.path().string());
    }
    write_small_files(job_.plan, work_.output(), flush_, &job_.runner);
    work_.publish(destination);
    report_published(written.losses, job_.report);
  }

  // Empty unless the journal vouches for every file.
  [[nodiscard]] std::optional<Losses> losses_of_all() const {
    const Journal journal(work_.journal(), work_.run(), flush_);
    Losses all;
    for (size_t file = 0; file < job_.plan.weights.size(); ++file) {
      const std::optional<Losses> losses = journal.finished(file);
      if (!losses) return std::nullopt;
      all.add(*losses);
    }
    return all;
  }

  // After a failure. Only what this run began alone is discarded. True if the work is kept.
  bool keep_or_discard(bool worth_resuming) {
    const bool alone = created_ && !part_;
    if (!alone || work_.is_claimed() || (worth_resuming && journal_ && journal_->has_grown()))
      return true;
    try {
      work_.remove(nullptr);
    } catch (const Error&) {
      return true;
    }
    return false;
  }

  [[nodiscard]] std::string with_advice(const std::exception& error) const {
    if (follows_) return error.what();
    return printable(fmt::format("{}. What was finished is kept in {}; {} goes on with it",
                                 error.what(), work_.path().string(),
                                 part_ ? "running this part again" : "--resume"));
  }

  const SaveJob& job_;
  std::optional<Part> part_;
  SaveStep step_;
  bool follows_;  // A step that a coordinator has begun.
  bool resumes_;
  bool flush_;
  Workspace work_;
  CheckedReader reader_;
  std::optional<Journal> journal_;
  bool created_ = false;
};

}  // namespace

void write_once(const SaveJob& job) {
  const Destination destination(job.report.path, job.options.overwrite, job.inputs, &job.plan);
  destination.check_space(job.report.bytes);
  CheckedReader reader(job.source);
  check_replicas(reader, job.runner);
  const bool flush = job.options.fsync;
  Staging staging(destination, flush);
  const Written written = write_files(job, reader, all_files(job), staging.path(), flush, nullptr);
  write_small_files(job.plan, staging.path(), flush, &job.runner);
  job.runner.poll();
  staging.publish();
  report_published(written.losses, job.report);
}

void write_resumably(const SaveJob& job, std::string recipe, SaveStep step) {
  ResumableWriting(job, std::move(recipe), step).run();
}

}  // namespace reloom
