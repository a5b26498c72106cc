#include "plan/executor.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>

#include "base/team.h"
#include "containers/striped_blob.h"
#include "plan/output_file.h"
#include "plan/task_builder.h"

namespace reloom {
namespace {

using Clock = std::chrono::steady_clock;

// So that the cores have work while other tasks wait for the disk.
constexpr int kWaitingWriters = 2;
// About the work that a kill loses, unless the source is striped.
constexpr auto kLongestRound = std::chrono::seconds(2);
// To settle a record early is to read it twice. For a stripe, which holds a share of the whole
// model, only much work at stake is worth that.
constexpr int64_t kCheapSettling = 64 * kMiB;
constexpr auto kWorthSaving = std::chrono::seconds(60);
// Rounds grow by this factor, from as many tasks for each worker.
constexpr size_t kRoundGrowth = 4;
// Less is not worth a thread.
constexpr int64_t kLeastBand = 256 * kKiB;

// A lock that `count` threads can hold at once. std::counting_semaphore can miss a wake-up in the
// libstdc++ versions that we support.
class Cores {
 public:
  explicit Cores(int count) : free_(count) {}

  void lock() {
    std::unique_lock guard(mutex_);
    released_.wait(guard, [&] { return free_ > 0; });
    --free_;
  }
  void unlock() {
    const std::scoped_lock guard(mutex_);
    ++free_;
    released_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  int free_;
};

bool is_striped(const Source& source) {
  return std::ranges::any_of(source.chunks(), [](const SourceChunk& chunk) {
    return dynamic_cast<const StripedBlob*>(&chunk.blob()) != nullptr;
  });
}

std::vector<const OutputTensor*> tensors_in(std::span<const PlannedFile> files) {
  std::vector<const OutputTensor*> tensors;
  for (const PlannedFile& file : files) {
    for (const Segment& segment : file.segments) {
      if (segment.tensor->encodes) tensors.push_back(segment.tensor);
    }
  }
  return tensors;
}

// Runs tasks in rounds. Between two, nothing is being read or written, so the sources' CRCs can be
// settled and the files flushed, and only then is the round journalled.
class Executor {
 public:
  Executor(CheckedReader& reader, const Writing& writing, Runner& runner)
      : reader_(reader),
        runner_(runner),
        journalled_(writing.journal != nullptr),
        striped_(is_striped(reader.source())),
        cores_(runner.threads()),
        peaks_(reader.source(), tensors_in(writing.files)) {
    if (writing.base != nullptr) base_ = std::make_unique<CheckedReader>(*writing.base);
    for (std::span<const Task> rest = writing.tasks; !rest.empty(); runner.poll()) {
      const size_t file = rest.front().file;
      const auto end =
          std::ranges::find_if(rest, [&](const Task& task) { return task.file != file; });
      add_file(writing, {rest.begin(), end});
      rest = {end, rest.end()};
    }
    const int count = runner.workers_for(TaskBuilder::memory_for(writing.tasks), kWaitingWriters);
    for (int i = 0; i < count; ++i) {
      builders_.emplace_back(reader, base_.get(), peaks_, writing.tasks);
    }
  }

  Written run() {
    size_t most = journalled_ ? kRoundGrowth * builders_.size() : pending_.size();
    while (!pending_.empty()) {
      most = std::min(most, pending_.size());
      run_round(most);
      most *= kRoundGrowth;
      std::erase_if(pending_, [&](const Pending& task) {
        if (!task.file->is_done(task.number)) return false;
        const Task& done = task.file->tasks()[task.number];
        uncommitted_ += done.end() - done.begin();
        return true;
      });
      if (pending_.empty() || is_worth_committing()) commit();
    }
    for (const OutputFile& file : files_) written_.losses.add(file.losses());
    return written_;
  }

 private:
  struct Pending {
    OutputFile* file;
    size_t number;
  };

  [[nodiscard]] bool is_worth_committing() const {
    if (reader_.unsettled() <= kCheapSettling) return true;
    const auto at_stake = Clock::now() - committed_at_;
    if (!striped_) return at_stake >= kLongestRound;
    return reader_.unsettled() <= uncommitted_ && at_stake > kWorthSaving;
  }

  void commit() {
    reader_.settle(&runner_);
    if (base_) base_->settle(&runner_);
    for (OutputFile& file : files_) {
      if (file.commit()) runner_.poll();
    }
    uncommitted_ = 0;
    committed_at_ = Clock::now();
  }

  void add_file(const Writing& writing, std::span<const Task> tasks) {
    OutputFile& file = files_.emplace_back(writing.files[tasks.front().file], tasks, writing.folder,
                                           writing.flush, writing.journal);
    for (size_t number = 0; number < tasks.size(); ++number) {
      const int64_t size = tasks[number].end() - tasks[number].begin();
      if (file.is_done(number)) {
        written_.skipped_bytes += size;
      } else {
        pending_.push_back({&file, number});
        written_.bytes += size;
        runner_.expect(size);
      }
    }
  }

  void run_round(size_t count) {
    const auto end = journalled_ ? Clock::now() + kLongestRound : Clock::time_point::max();
    runner_.for_each(count, static_cast<int>(builders_.size()), [&](size_t index, size_t worker) {
      if (index > 0 && Clock::now() > end) return;
      const auto [file, number] = pending_[index];
      const Task& task = file->tasks()[number];
      TaskRecord record;
      record.task = number;
      {
        const std::scoped_lock turn(cores_);
        builders_[worker].build(task, record);
      }
      builders_[worker].write(file->writer(), record);
      file->add(std::move(record));
      runner_.advance(task.end() - task.begin());
    });
  }

  CheckedReader& reader_;
  std::unique_ptr<CheckedReader> base_;
  Runner& runner_;
  bool journalled_;
  bool striped_;
  Cores cores_;
  Peaks peaks_;
  std::deque<OutputFile> files_;
  std::deque<TaskBuilder> builders_;
  std::vector<Pending> pending_;
  Written written_;
  int64_t uncommitted_ = 0;  // Bytes of output.
  Clock::time_point committed_at_ = Clock::now();
};

// A whole tensor's bands, and how many workers to give them.
std::pair<std::vector<Box>, int> share_out(const OutputTensor& tensor, int64_t scratch,
                                           const Runner& runner) {
  const Box whole = Box::whole(tensor.stored->shape);
  const int count = runner.workers_for(scratch);
  int64_t limit = BandLimits(runner.memory()).for_box(tensor, whole);
  // A small tensor is shared out too, unless each band would then read all of it.
  if (!tensor.transposes) {
    limit = std::min(limit, std::max(tensor.bytes(whole.shape) / count / 4, kLeastBand));
  }
  std::vector<Box> bands = cut_into_bands(tensor, whole, limit);
  const int workers = std::min(count, static_cast<int>(bands.size()));
  return {std::move(bands), workers};
}

}  // namespace

Written write_planned_files(CheckedReader& reader, const Writing& writing, Runner& runner) {
  return Executor(reader, writing, runner).run();
}

void read_tensor(CheckedReader& reader, const OutputTensor& tensor, std::byte* out, Runner& runner,
                 KeptTeam* kept) {
  const auto shared = share_out(tensor, Gatherer::kScratch, runner);
  const std::vector<Box>& bands = shared.first;
  std::vector<Worker> workers = make_workers(shared.second, reader);
  KeptTeam own;
  (kept != nullptr ? *kept : own)
      .for_each(runner, shared.second, bands.size(), [&](size_t index, size_t number) {
        Worker& worker = workers[number];
        worker.requests.clear();
        request_band(tensor, bands[index], out + tensor.offset_of(bands[index]), worker);
        worker.gatherer.gather(worker.requests);
      });
  reader.settle(&runner);
}

void encode_tensor(CheckedReader& reader, const OutputTensor& first_plane,
                   std::span<std::byte* const> planes, Peaks& peaks, Runner& runner,
                   KeptTeam* kept) {
  const auto shared = share_out(first_plane, Encoder::memory_for(first_plane), runner);
  const std::vector<Box>& bands = shared.first;
  std::vector<Encoder> encoders;
  while (std::ssize(encoders) < shared.second) encoders.emplace_back(reader, nullptr, peaks);
  KeptTeam own;
  (kept != nullptr ? *kept : own)
      .for_each(runner, shared.second, bands.size(), [&](size_t index, size_t number) {
        std::vector<std::byte*> starts(planes.begin(), planes.end());
        for (size_t plane = 0; plane < starts.size(); ++plane) {
          starts[plane] +=
              OutputTensor::plane_of(*first_plane.stored, plane).offset_of(bands[index]);
        }
        encoders[number].encode(first_plane, bands[index], starts, nullptr);
      });
  reader.settle(&runner);
}

}  // namespace reloom
