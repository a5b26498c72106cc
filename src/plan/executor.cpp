#include "plan/executor.h"

#include <condition_variable>
#include <map>

#include "base/crc32.h"
#include "base/file_writer.h"
#include "plan/gatherer.h"

namespace reloom {
namespace {

// So that the cores have work while other tasks wait for the disk.
constexpr int kWaitingWriters = 2;

// One output file, open from its first task to its last.
class OpenFile {
 public:
  void add_task() { ++tasks_left_; }

  FileWriter& writer(const PlannedFile& plan, const fs::path& folder, bool flush) {
    const std::scoped_lock lock(mutex_);
    if (!writer_) writer_ = std::make_unique<FileWriter>(folder / plan.path, plan.size(), flush);
    return *writer_;
  }

  // For a band that is only part of its record.
  void note_crc(const Band& band, std::uint32_t crc) {
    const std::scoped_lock lock(mutex_);
    crcs_[band.offset] = {&band, crc};
  }

  void task_done(const PlannedFile& plan) {
    if (--tasks_left_ > 0) return;
    std::uint32_t record_crc = 0;
    for (const auto& [offset, entry] : crcs_) {
      const auto& [band, crc] = entry;
      record_crc = band->is_first() ? crc : crc32_join(record_crc, crc, band->size);
      if (!band->is_last()) continue;
      const std::string tail = band->segment->frame->tail_with(record_crc);
      writer_->write_last(offset + band->size, std::as_bytes(std::span(tail)));
    }
    writer_->write_last(0, std::as_bytes(std::span(plan.header)));
    writer_->finish();
    writer_.reset();
    crcs_.clear();
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<FileWriter> writer_;
  std::map<int64_t, std::pair<const Band*, std::uint32_t>> crcs_;
  std::atomic<size_t> tasks_left_ = 0;
};

void build(const Task& task, std::byte* data, Worker& worker, OpenFile& file) {
  const auto at = [&, begin = task.begin()](int64_t offset) { return data + (offset - begin); };
  const auto put = [&](int64_t offset, const std::string& bytes) {
    std::ranges::copy(std::as_bytes(std::span(bytes)), at(offset));
  };
  worker.requests.clear();
  for (const Band& band : task.bands) {
    band.segment->tensor->request(band.box, at(band.offset), worker.requests);
  }
  worker.gatherer.gather(worker.requests);

  for (const Band& band : task.bands) {
    const Frame* frame = band.segment->frame.get();
    if (frame == nullptr) continue;
    const std::uint32_t crc = crc32({at(band.offset), static_cast<size_t>(band.size)});
    if (band.is_first()) put(band.begin(), frame->head);
    if (band.is_last()) put(band.offset + band.size, frame->tail_with(crc));
    if (!band.is_first() || !band.is_last()) file.note_crc(band, crc);
  }
}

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

}  // namespace

void write_planned_files(CheckedReader& reader, std::span<const PlannedFile> files,
                         std::span<const Task> tasks, const fs::path& folder, bool flush,
                         Runner& runner) {
  std::vector<OpenFile> open_files(files.size());
  int64_t largest = 256 * kKiB;  // From here up, buffers start on a page.
  for (const Task& task : tasks) {
    open_files[task.file].add_task();
    largest = std::max(largest, task.end() - task.begin() + FileWriter::alignment());
    runner.expect(task.end() - task.begin());
  }
  const int count = runner.workers_for(largest + Gatherer::kScratch, kWaitingWriters);
  std::vector<Worker> workers = make_workers(count, reader);
  Cores cores(runner.threads());

  runner.for_each(tasks.size(), count, [&](size_t index, size_t worker) {
    const Task& task = tasks[index];
    const int64_t size = task.end() - task.begin();
    OpenFile& file = open_files[task.file];
    std::byte* data =
        workers[worker].buffer.reserve(largest) + task.begin() % FileWriter::alignment();
    {
      const std::scoped_lock turn(cores);
      build(task, data, workers[worker], file);
    }
    file.writer(files[task.file], folder, flush)
        .write(task.begin(), {data, static_cast<size_t>(size)});
    file.task_done(files[task.file]);
    runner.advance(size);
  });
  reader.settle();
}

void read_tensor(CheckedReader& reader, const OutputTensor& tensor, std::byte* out,
                 Runner& runner) {
  const Box whole = Box::whole(tensor.stored->shape);
  const std::vector<Box> bands =
      cut_into_bands(tensor, whole, BandLimits(runner.memory()).for_box(tensor, whole));
  std::vector<std::byte*> starts;
  starts.reserve(bands.size());
  for (const Box& band : bands)
    starts.push_back(std::exchange(out, out + tensor.bytes(band.shape)));

  const int count = runner.workers_for(Gatherer::kScratch);
  std::vector<Worker> workers = make_workers(count, reader);
  runner.for_each(bands.size(), count, [&](size_t index, size_t number) {
    Worker& worker = workers[number];
    worker.requests.clear();
    tensor.request(bands[index], starts[index], worker.requests);
    worker.gatherer.gather(worker.requests);
  });
  reader.settle();
}

}  // namespace reloom
